import pytest

from tests.amd_emulator.runner import ARCHITECTURES
from tests.support.rotation import CDNA, MANY, RDNA, runs_on


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 12])
@pytest.mark.parametrize("test", ["tests/lower/test_a.py::test_a", "tests/lower/test_a.py::test_d"])
def test_every_case_runs_on_an_amd_simulator_and_in_a_second_way(test, count):
    cases = {f"case {number}" for number in range(count)}
    emulated = {chip: runs_on(test, cases, chip, emulated=True) for chip in ARCHITECTURES}
    as_code, on_hopper = set().union(*emulated.values()), runs_on(test, cases, "sm_90", emulated=False)
    if count < MANY:
        assert as_code == on_hopper == cases
    else:
        assert as_code == cases - on_hopper and abs(len(as_code) - len(on_hopper)) <= 2
    simulated = [runs_on(test, cases, family[0], emulated=False) for family in (CDNA, RDNA)]
    assert all(simulated) and set().union(*simulated) == cases
    assert all(any(emulated[chip] for chip in family) for family in (CDNA, RDNA))
    assert count < 12 or all(emulated.values())
