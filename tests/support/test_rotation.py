import pytest

from tests.amd_emulator.runner import ARCHITECTURES
from tests.support.rotation import CDNA, RDNA, runs_on


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("test", ["tests/lower/test_a.py::test_a", "tests/lower/test_a.py::test_d"])
def test_every_case_meets_both_families(test, count):
    cases = [f"case {number}" for number in range(count)]
    emulated = {chip: runs_on(test, cases, chip, emulated=True) for chip in ARCHITECTURES}
    assert sum(map(len, emulated.values())) == max(count, 2)
    assert set().union(*emulated.values()) == runs_on(test, cases, "sm_90", emulated=False) == set(cases)
    for family in (CDNA, RDNA):
        as_code = set().union(*(emulated[chip] for chip in family))
        simulated = runs_on(test, cases, family[0], emulated=False)
        assert as_code and simulated and as_code | simulated == set(cases)
    assert count < 6 or all(emulated.values())
