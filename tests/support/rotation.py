"""Deals the cases of a test among the AMD targets, for `pytest --rotate`.

The cases of a test take turns between CDNA and RDNA. A case runs as machine code on one chip of its family, and on the
simulator for the other family. A test with a single case runs on both families, in both ways.
"""

import zlib

CDNA, RDNA = ("gfx942", "gfx950"), ("gfx1100", "gfx1201", "gfx1250")
# Where each chip has code of its own, and kernels are small.
EVERY_CHIP = ("tests/dsl/", "tests/isa/", "tests/backend/")


def _scrambled(text):
    return zlib.crc32(text.encode())


def runs_on(test, cases, target, emulated):
    """Those of a test's `cases` that `target` gets. Both are named by text, which is the same in every process."""
    if target not in CDNA + RDNA or test.startswith(EVERY_CHIP):
        return set(cases)
    turns = sorted(cases, key=_scrambled) * (2 if len(cases) == 1 else 1)
    chosen = set()
    for turn, case in enumerate(turns, _scrambled(test)):
        family = (CDNA, RDNA)[turn % 2]
        chip = family[turn // 2 % len(family)]
        if (target == chip) if emulated else (target not in family):
            chosen.add(case)
    return chosen
