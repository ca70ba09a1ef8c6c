"""Writes flydsl/dsl/math/coefficients.py: `python tools/fit_coefficients.py` (about a minute).

Each polynomial is the shortest minimax fit whose error, relative to the function it is part of, meets its goal.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

mp.prec = 256
GRID = 400


class Problem(NamedTuple):
    meaning: str
    function: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]  # turns the polynomial's error into the relative error of the result
    interval: tuple[float, float]
    guard_bits: float = 1.5  # how far below half an ULP the error has to be


def odd(name: str, function: Callable[[mpf], mpf], limit: float, guard_bits: float = 1.5) -> Problem:
    return Problem(
        f"{name}(x) = x + x^3 P(x^2) for |x| <= {limit}",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, limit**2),
        guard_bits,
    )


def scaled_erfc(t: mpf) -> mpf:
    x = 3 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


def problems(bits: int) -> dict[str, Problem]:
    erf_end, erfc_end = (4, 11) if bits == 32 else (6, 28)
    return {
        "EXP": Problem(
            "exp(x) = 1 + x + x^2 P(x) for |x| <= 0.35",
            lambda x: (mp.expm1(x) - x) / x**2,
            lambda x: x**2 / abs(mp.expm1(x)),
            (-0.35, 0.35),
        ),
        "LOG": Problem(
            "log(1 + x) = x + x^2 P(x) for -0.293 <= x <= 0.415",
            lambda x: (mp.log1p(x) - x) / x**2,
            lambda x: x**2 / abs(mp.log1p(x)),
            (-0.293, 0.415),
            0.5,
        ),
        "ATANH": Problem(
            "2 atanh(x) = 2 x + 2/3 x^3 + x^5 P(x^2) for |x| <= 0.172",
            lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
            lambda z: z**2 / 2,
            (0, 0.172**2),
            12,
        ),
        "SIN": odd("sin", mp.sin, 0.79),
        "COS": Problem(
            "cos(x) = 1 + x^2 P(x^2) for |x| <= 0.79",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            (0, 0.79**2),
        ),
        "TAN": odd("tan", mp.tan, 0.79),
        "ASIN": odd("asin", mp.asin, 0.5),
        "ATAN": odd("atan", mp.atan, 1),
        "SINH": odd("sinh", mp.sinh, 1),
        "TANH": odd("tanh", mp.tanh, 0.7, 0),
        "ERF": Problem(
            "erf(x) = x + x P(x^2) for |x| <= 1",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
            (0, 1),
            0,
        ),
        "ERF_TAIL": Problem(
            "erf(1 + x) = 1 - 2^P(x), from x = 0 until it rounds to 1",
            lambda x: mp.log(mp.erfc(1 + x), 2),
            lambda x: mp.ln2 * mp.erfc(1 + x) / mp.erf(1 + x),
            (0, erf_end - 1),
            0,
        ),
        "ERFC": Problem(
            "erfc(x) = exp(-x^2) (1 + P(t)) / (1 + 2 x) with t = (x - 3) / (x + 3), from x = 0 until it underflows",
            lambda t: scaled_erfc(t) - 1,
            lambda t: 1 / scaled_erfc(t),
            (-1, (erfc_end - 3) / (erfc_end + 3)),
        ),
    }


def remez(points: list[mpf], values: list[mpf], weights: list[mpf], terms: int) -> tuple[list[mpf], mpf]:
    """The best coefficients on a grid, highest power first, and their worst weighted error."""
    reference = [round(k * (GRID - 1) / terms) for k in range(terms + 1)]
    for _ in range(12):
        rows = [
            [points[i] ** power for power in reversed(range(terms))] + [(-1) ** k / weights[i]]
            for k, i in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[i] for i in reference]))
        errors = [(mp.polyval(coefficients, x) - y) * w for x, y, w in zip(points, values, weights, strict=True)]
        sizes = [abs(error) for error in errors]
        runs = itertools.groupby(range(GRID), key=[error > 0 for error in errors].__getitem__)
        reference = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(reference) > terms + 1:
            reference.pop(0 if sizes[reference[0]] < sizes[reference[-1]] else -1)
        if max(sizes) < 1.02 * abs(level):
            break
    return coefficients, max(sizes)


def fit(problem: Problem, bits: int) -> list[str]:
    low, high = problem.interval
    points = [low + (high - low) * (1 - mp.cos(mp.pi * (i + 0.5) / GRID)) / 2 for i in range(GRID)]
    values, weights = [problem.function(x) for x in points], [problem.weight(x) for x in points]
    dtype = np.float32 if bits == 32 else np.float64
    goal = float(np.finfo(dtype).epsneg) / 2**problem.guard_bits
    for terms in itertools.count(2):
        coefficients, error = remez(points, values, weights, terms)
        if error < goal:
            return [str(dtype(coefficient)) for coefficient in reversed(coefficients)]
    raise AssertionError("unreachable")


def main() -> None:
    lines = ['"""Polynomials for each float width, constant term first. Written by tools/fit_coefficients.py."""', ""]
    lines += ["Polynomial = dict[int, tuple[float, ...]]"]
    for name, problem in problems(32).items():
        lines += ["", f"# {problem.meaning}", f"{name}: Polynomial = {{"]
        for bits in (32, 64):
            numbers = ", ".join(fit(problems(bits)[name], bits))
            lines += textwrap.wrap(f"{bits}: ({numbers}),", 120, initial_indent=" " * 4, subsequent_indent=" " * 9)
        lines += ["}  # fmt: skip"]
    with mp.workprec(1400):
        two_over_pi = f"{int(mp.ldexp(2 / mp.pi, 1280)):x}"
    lines += ["", "# The first 1280 bits after the binary point of 2/pi", "TWO_OVER_PI = int("]
    lines += [f'    "{part}"' for part in textwrap.wrap(two_over_pi, 80)]
    lines[-1] += ","
    lines += ["    16,", ")", ""]
    (Path(__file__).parents[1] / "flydsl/dsl/math/coefficients.py").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
