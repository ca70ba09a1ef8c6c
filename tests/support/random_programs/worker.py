"""What a worker process does with one seed."""

import faulthandler
import gc
import math
import time
import traceback
from typing import NamedTuple


class Outcome(NamedTuple):
    status: str  # "ok", "skipped" or "FAILED"
    where: str = ""
    seconds: float = 0
    plans: tuple = ()
    report: str = ""

    def __str__(self):
        line = " ".join([self.status, self.where, f"{self.seconds:.2f}s", *dict.fromkeys(self.plans)])
        return f"{line}\n{self.report}" if self.report else line


def run_seed(seed, target, options):
    # Only workers load the compiler, and they do so under the environment that the parent has set.
    from flydsl.runtime.placement import matching_gpu
    from flydsl.targets import TARGETS
    from tests.support.random_programs.cases import random_case, random_chain_case
    from tests.support.random_programs.checking import check, describe, failure, shrink

    gc.set_threshold(200_000, 20, 100)
    faulthandler.enable()
    faulthandler.dump_traceback_later(options.patience, exit=True)
    case, start, log = (random_chain_case if options.chains else random_case)(seed), time.process_time(), []
    where = "device" if matching_gpu(TARGETS[target]) else "simulator"
    try:
        if options.most_elements < math.inf and _largest(case.build()[0]) > options.most_elements:
            return Outcome("skipped")
        kernels = check(case, target, log).lowered.scheduled.kernels
        plans = tuple("chain" if k.region.family == "chain" else type(k.plan).__name__ for k in kernels)
        return Outcome("ok", f"{where} {'scheduled' if log else 'default'}", time.process_time() - start, plans)
    except Exception as error:
        seconds, report = time.process_time() - start, ""
        if not options.no_shrink:
            case = shrink(case, target)
            report, error = describe(case, target) + "\n", failure(case, target) or error
        return Outcome("FAILED", where, seconds, report=report + "".join(traceback.format_exception(error, limit=-3)))
    finally:
        faulthandler.cancel_dump_traceback_later()


def _largest(function):
    return max(math.prod(value.shape) for node in function.nodes for value in node.results)
