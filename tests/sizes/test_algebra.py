"""Sizes against Python's ints, at every point of small ranges."""

import itertools
import operator
import random

import pytest

from flydsl import sizes
from flydsl.sizes.domain import Domain

POINTS = [{"s0": n, "s1": m} for n, m in itertools.product(range(2, 20), range(5, 12))]
OPERATIONS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


def symbols(tracing=False):
    domain = Domain()
    domain.tracing = tracing
    return domain, domain.symbol(7, 2, 19), domain.symbol(9, 5, 11)


def values(extent):
    return [sizes.at([extent], point)[0] for point in POINTS]


@pytest.mark.parametrize("seed", range(6))
def test_arithmetic_bounds_and_multiples(seed):
    rng, (domain, n, m) = random.Random(seed), symbols()
    known = [(x, values(x)) for x in (n, m, 1, 2, 3, 4, 8, -5)]
    for _ in range(40):
        (a, of_a), (b, of_b), operation = rng.choice(known), rng.choice(known[:12]), rng.choice(OPERATIONS)
        if operation in OPERATIONS[3:] and sizes.lower_bound(b) <= 0 <= sizes.upper_bound(b):
            continue
        result, expected = operation(a, b), list(map(operation, of_a, of_b))
        assert values(result) == expected, (a, operation, b, result)
        assert sizes.lower_bound(result) <= min(expected) and max(expected) <= sizes.upper_bound(result), result
        assert all(value % (sizes.gcd(result) or 1) == 0 for value in expected)
        if len(str(result)) < 50:
            known.append((result, expected))
    assert not domain.guards


def test_what_a_compiler_needs_to_know():
    domain, n, m = symbols()
    assert (n * m * 8) // n is m * 8 and (n * m + n) // (m + 1) is n
    assert (n * 16) % 8 == 0 and n % 8 != 0
    assert divmod(n * m - 1, n) == (m - 1, n - 1)
    assert sizes.provably_le(n, (n + 7) // 8 * 8) and sizes.provably_le(m, n * m) and not sizes.provably_le(n, m)
    assert (sizes.lower_bound(n % 4), sizes.upper_bound(n % 4)) == (0, 3)
    assert sizes.common_factor(n * m * 4, n * 6) is n * 2
    assert not domain.guards


def test_strided_pieces_add_up_to_their_whole():
    _, n, m = symbols()
    assert (n + 1) // 2 + n // 2 is n and m * ((n + 2) // 3) + m * ((n + 1) // 3) + 1 + m * (n // 3) is m * n + 1
    assert values((n + 2) // 3 + n // 3) == [(point["s0"] + 2) // 3 + point["s0"] // 3 for point in POINTS]


def test_common_factors_that_are_sums():
    _, n, m = symbols()
    assert sizes.common_factor((n + 1) * (m + 1) * 2, (n + 1) * (m + 2) * 4) is (n + 1) * 2
    assert sizes.common_factor((n + 1) * m, (n + 1) * (n + 3)) is n + 1 and sizes.common_factor(n + 1, n + 2) == 1


@pytest.mark.filterwarnings("ignore:this needs a dynamic size")
@pytest.mark.parametrize(
    "question",
    [
        lambda n, m: n < m,
        lambda n, m: n >= 7.5,
        lambda n, m: n == m,
        lambda n, m: n + 2 == m,
        lambda n, m: bool(n % 2),
        lambda n, m: len(range(n)),
        lambda n, m: n in {3, 4},
        lambda n, m: n / m > 0.5,
        lambda n, m: max(n, m) is m,
    ],
)
def test_an_answer_holds_wherever_its_guards_do(question):
    domain, n, m = symbols(tracing=True)
    answer = question(n, m)
    allowed = [point for point in POINTS if all(guard.holds(point) for guard in domain.guards.values())]
    assert {"s0": 7, "s1": 9} in allowed and len(allowed) < len(POINTS)
    assert all(question(point["s0"], point["s1"]) == answer for point in allowed)
