"""Runs a range of seeds. Under the AMD emulator, give its chip as the only target."""

import argparse
import math
import os
import sys
import traceback
from collections import Counter

from tests.support.random_programs.cases import random_case
from tests.support.random_programs.checking import check, describe, failure, shrink


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", help="FIRST:STOP")
    parser.add_argument("--targets", default="gfx942,sm_90,gfx1100", help="taken in turn")
    parser.add_argument("--no-shrink", action="store_true")
    parser.add_argument("--most-elements", type=int, default=math.inf, help="skips the seeds with a larger input")
    options = parser.parse_args()
    os.environ.setdefault("FLYDSL_SANITIZE", "1")
    os.environ.setdefault("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    targets, seen = options.targets.split(","), Counter()
    for seed in range(*map(int, options.seeds.split(":"))):
        case, target = random_case(seed), targets[seed % len(targets)]
        if any(math.prod(each.shape) > options.most_elements for each in case.inputs):
            continue
        seen["programs"] += 1
        print(seed, end="\r", file=sys.stderr, flush=True)  # in case it ends the process
        try:
            seen.update(type(step.plan).__name__ for step in check(case, target).lowered.steps)
        except Exception as error:
            seen["failures"] += 1
            case = case if options.no_shrink else shrink(case, target)
            report = "".join(traceback.format_exception(failure(case, target) or error, limit=-3))
            print(f"=== seed {seed}\n{describe(case, target)}\n{report}", flush=True)
        if seen["programs"] % 100 == 0:
            print(f"--- up to seed {seed}: {dict(seen)}", flush=True)
    print(f"--- done: {dict(seen)}")
    return bool(seen["failures"])


if __name__ == "__main__":
    sys.exit(main())
