"""Runs a range of seeds, and prints a line for each. Under the AMD emulator, give its chip as the only target.

A target that matches the machine's GPU runs there, and any other on the simulator.
"""

import argparse
import math
import multiprocessing
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from flydsl.targets import TARGETS
from tests.support.random_programs.worker import Outcome, run_seed


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", help="FIRST:STOP")
    parser.add_argument("--targets", default=",".join(TARGETS), help="taken in turn")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--chains", action="store_true", help="every seed is a chain of dots")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--most-elements", type=int, default=math.inf, help="skips the seeds with a larger value")
    parser.add_argument("--patience", type=float, default=600, help="seconds after which a seed counts as hung")
    return parser.parse_args()


def main():
    options = parse()
    for name, value in {"FLYDSL_SANITIZE": "1", "FLYDSL_RUNTIME_ENABLE_CACHE": "0", "OMP_NUM_THREADS": "1"}.items():
        os.environ.setdefault(name, value)
    seeds, targets = iter(range(*map(int, options.seeds.split(":")))), options.targets.split(",")
    totals, plans, lock = Counter(), Counter(), threading.Lock()

    def until_a_failure(worker):
        """A failure may have ended the process, or left its GPU unusable."""
        for seed in seeds:
            target = targets[seed % len(targets)]
            try:
                outcome = worker.submit(run_seed, seed, target, options).result()
            except BrokenProcessPool:
                outcome = Outcome("FAILED", report="its process crashed or hung")
            with lock:
                totals[outcome.status] += 1
                plans.update(outcome.plans)
                print(seed, target, outcome, flush=True)
            if outcome.status == "FAILED" and outcome.where != "simulator":
                return True
        return False

    def serve(_):
        more = True
        while more:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                more = until_a_failure(worker)

    with ThreadPoolExecutor(options.jobs) as threads:
        try:
            list(threads.map(serve, range(options.jobs)))
        finally:
            for _ in seeds:  # so that an interrupt stops every thread
                pass
    print(f"--- done: {dict(totals)}\n--- plans: {dict(plans)}")
    return bool(totals["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
