"""Deals the cases of a test among the targets, for `pytest --rotate`.

The cases of a test take turns between CDNA and RDNA. A case runs on the simulator for one family, as machine code on
one chip of the other, and on sm_90. In a test with many cases, those last two take turns as well. A test with a
single case runs on both families, in both ways.
"""

import zlib

CDNA, RDNA = ("gfx942", "gfx950"), ("gfx1100", "gfx1201", "gfx1250")
# Where each chip has code of its own, and kernels are small.
EVERY_CHIP = ("tests/dsl/", "tests/isa/", "tests/backend/")
MANY = 4  # the fewest cases that reach both families as machine code when only half of them do


def _scrambled(text):
    return zlib.crc32(text.encode())


def runs_on(test, cases, target, emulated):
    """Those of a test's `cases` that `target` gets. Both are named by text, which is the same in every process."""
    if test.startswith(EVERY_CHIP):
        return set(cases)
    turns = sorted(cases, key=_scrambled) * (2 if len(cases) == 1 else 1)
    halves = 2 if len(cases) >= MANY else 1
    chosen = set()
    for turn, case in enumerate(turns, _scrambled(test)):
        family, half = (CDNA, RDNA)[turn % 2], turn // 2 % halves
        if target not in CDNA + RDNA:
            runs = half == halves - 1
        elif emulated:
            runs = half == 0 and target == family[turn // (2 * halves) % len(family)]
        else:
            runs = target not in family
        if runs:
            chosen.add(case)
    return chosen
