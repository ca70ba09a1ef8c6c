"""The array API standard, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import flydsl
import flydsl.graph as fg
from tests.support.graphs import normal

# The standard's main namespace, without complex dtypes and what gives shapes that depend on data.
STANDARD = """
    __array_api_version__ __array_namespace_info__ e inf nan newaxis pi bool int8 int16 int32 int64 uint8 uint16 uint32
    uint64 float32 float64 arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones
    ones_like tril triu zeros zeros_like astype can_cast finfo iinfo isdtype result_type abs acos acosh add asin asinh
    atan atan2 atanh bitwise_and bitwise_left_shift bitwise_invert bitwise_or bitwise_right_shift bitwise_xor ceil clip
    conj copysign cos cosh divide equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf
    isnan less less_equal log log1p log2 log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
    multiply negative nextafter not_equal positive pow real reciprocal remainder round sign signbit sin sinh square sqrt
    subtract tan tanh trunc take take_along_axis matmul matrix_transpose tensordot vecdot broadcast_arrays
    broadcast_shapes broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll squeeze stack tile
    unstack argmax argmin count_nonzero searchsorted where isin argsort sort cumulative_prod cumulative_sum max mean min
    prod std sum var all any diff
"""
EDGES = np.float32([-np.inf, -3.4028235e38, -1, -1e-45, -0.0, 0, 1e-45, 1, 1, np.inf, np.nan, np.nan])
WHOLE = np.random.default_rng(0).integers(-60, 60, (6, 15), np.int8)

# Each takes the namespace, so that NumPy runs the very same code.
CASES = {
    "searchsorted": (lambda xp, a, v: [xp.searchsorted(a, v, side=s) for s in ("left", "right")], EDGES, EDGES[::-1]),
    "a sorter": (lambda xp, a: [xp.searchsorted(a, v, sorter=xp.argsort(a)) for v in (a, 300, 0.5)], WHOLE[0]),
    "nothing to search": (lambda xp, v: [xp.searchsorted(v[:0], v), xp.isin(v, v[:0])], EDGES),
    "isin": (lambda xp, a: [xp.isin(a, a[1:] * 2), xp.isin(a, a[0], invert=True), xp.isin(a, 300)], WHOLE),
    "nextafter": (lambda xp, a: [xp.nextafter(a[:, None], a), xp.nextafter(a, 2.0)], EDGES),
    "nextafter in 16 bits": (lambda xp, a: [xp.nextafter(a[:, None], a)], np.float16([-1, 0, 6e-8, 65504, np.nan])),
    "diff": (
        lambda xp, a: [xp.diff(a, n=2), xp.diff(a, axis=0, prepend=a[:2]), xp.diff(a > 0), xp.diff(a, n=16)],
        WHOLE,
    ),
    "diff with a number": (lambda xp, a: [xp.diff(a, append=1.0).astype(xp.float32)], np.float32([1, 4, 9])),
    "meshgrid": (lambda xp, a: [*xp.meshgrid(a[:2], a[:3], a[:4]), *xp.meshgrid(a, a[:2], indexing="ij")], WHOLE[0]),
    "real numbers": (lambda xp, a: [xp.real(a), xp.imag(a), xp.conj(a)], normal(3)),
    "median padding": (lambda xp, *xs: [xp.pad(x, (1, 2), mode="median") for x in xs], WHOLE, EDGES[:-2], EDGES),
}


def test_every_name_is_there():
    assert [name for name in STANDARD.split() if not hasattr(fg, name)] == []


@pytest.mark.parametrize("name", CASES)
def test_functions(name):
    function, *arrays = CASES[name]
    with np.errstate(all="ignore"):
        expected = function(np, *arrays)
    jitted = fg.jit(lambda *xs: function(xs[0].__array_namespace__(), *xs))
    for found in (jitted.reference(*arrays), *([jitted(*arrays)] if name in ("searchsorted", "nextafter") else [])):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
            assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


def test_code_for_any_library_can_pass_devices_and_copies():
    def portable(x):
        xp, options = x.__array_namespace__(api_version="2023.12"), {"dtype": x.dtype, "device": x.device}
        y = xp.reshape(xp.asarray(x, copy=True, **options), (1, 3), copy=False).to_device(x.device)
        assert xp.empty((2, 3), **options).shape == (2, 3) and xp.empty_like(x, device=x.device).dtype == x.dtype
        return xp.astype(y, xp.float32, copy=False) + xp.eye(3, **options) + xp.arange(3, **options)

    np.testing.assert_array_equal(fg.jit(portable).reference(x := normal(3)), portable(x))


def test_questions_about_dtypes():
    names = fg.__array_namespace_info__().dtypes()
    assert set(names) == set(np.__array_namespace_info__().dtypes()) - {"complex64", "complex128"}
    for name, dtype in names.items():
        for kind in ("bool", "signed integer", "integral", "numeric", ("unsigned integer", "real floating"), np.int8):
            assert fg.isdtype(dtype, kind) == np.isdtype(np.dtype(name), kind)
        for other in names:
            same_kind = np.dtype(name).kind.replace("u", "i") == np.dtype(other).kind.replace("u", "i")
            assert fg.can_cast(dtype, other) == (same_kind and np.can_cast(name, other))
    assert fg.iinfo(WHOLE) == (8, 127, -128, fg.int8) and fg.iinfo(np.uint64).max == 2**64 - 1
    assert fg.finfo(ml_dtypes.bfloat16)[:2] == (16, 2**-7) and fg.finfo(fg.float8_e4m3fn).max == 448


@pytest.mark.parametrize(
    ("mistake", "argument"),
    [
        (lambda x: fg.zeros(3, device="cuda"), "device"),
        (lambda x: fg.asarray(x, dtype=fg.int8, copy=False), "copy"),
        (lambda x: fg.searchsorted(x[None], x), "x1"),
        (lambda x: fg.searchsorted(x, x, side="up"), "side"),
        (lambda x: fg.diff(x, n=-1), "n"),
        (lambda x: fg.meshgrid(x, indexing="yx"), "indexing"),
        (lambda x: fg.iinfo(x), "type"),
        (lambda x: fg.isdtype(x.dtype, "float"), "kind"),
        (lambda x: x.__array_namespace__(api_version="1999.01"), "api_version"),
    ],
)
def test_a_mistake_names_its_argument(mistake, argument):
    with pytest.raises(flydsl.ArgumentError, match=rf"test_array_api.py:\d+: {argument}: "):
        fg.jit(mistake).trace(normal(3))
