"""Runs a function with dynamic axes over several sizes, and counts its programs."""

import numpy as np

import flydsl.graph as fg


def programs_of(function):
    return function._dispatcher.programs


def check_sizes(function, dynamic, arguments, sizes, expected=None, programs=1, tolerance=1e-5, **options):
    """`arguments(rng, size)` makes the arrays, and `expected` the results, by default with the NumPy reference."""
    jitted, rng = fg.jit(function, dynamic=dynamic, **options), np.random.default_rng(0)
    for size in sizes:
        given = arguments(rng, size)
        wanted = (expected or jitted.reference)(*given)
        results = jitted(*given)
        pairs = zip(results, wanted, strict=True) if isinstance(results, tuple) else [(results, wanted)]
        for result, reference in pairs:
            assert result.shape == reference.shape, size
            scale = np.abs(reference.astype(np.float64)).mean() if reference.size else 0
            np.testing.assert_allclose(
                result.astype(np.float64), reference.astype(np.float64), tolerance, tolerance * scale, err_msg=str(size)
            )
    made = programs_of(jitted)
    assert len(made) == programs, "\n\n".join(str(program.signature) for program in made)
    return made
