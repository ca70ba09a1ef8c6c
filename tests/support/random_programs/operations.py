"""Random operations. Each takes a random generator and two tensors of any shape and dtype.

All but those in `INEXACT` give the same bits in any order of evaluation: floats are summed only as small integers.
"""

import math

import numpy as np

import flydsl.expr as fx
import flydsl.graph as fg
from tests.support.random_programs.arrays import DTYPES, FLOAT8S, FLOATS, INTEGERS


def _number(x):
    return x.to(fg.float32) if x.dtype in FLOAT8S else x.to(fg.int32) if x.dtype == fg.bool else x


def _integer(x):
    return x if x.dtype.is_integer else x.to(fg.int32)


def _summable(x):
    x = _number(x)
    return fg.where(fg.isfinite(x), x.to(fg.int8).to(x.dtype), x) if x.dtype.is_float else x


def _tiny(x, dtype):
    return (x.to(fg.int8) // 16).to(dtype)


def _with_axis(rng, x):
    x = x if x.ndim else x[None]
    return x, rng.choice([rng.randrange(x.ndim), x.ndim - 1])


def _axes(rng, x):
    x, axis = _with_axis(rng, x)
    return x, (axis,) if rng.random() < 0.6 else tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))


def _fit(rng, y, shape):
    """Something of this shape, made from y."""
    size = math.prod(shape)
    if y.ndim <= len(shape) and all(a in (1, b) for a, b in zip(y.shape[::-1], shape[::-1], strict=False)):
        return fg.broadcast_to(y, shape)
    if y.shape[::-1] == shape:
        return fg.permute_dims(y, tuple(reversed(range(y.ndim))))
    if y.size in shape and y.size != size:
        axis = shape.index(y.size)
        return fg.broadcast_to(y.reshape([n if k == axis else 1 for k, n in enumerate(shape)]), shape)
    flat = y.reshape(y.size)
    if y.size >= size:
        return flat[:size].reshape(shape)
    if y.size and rng.random() < 0.7:
        return fg.tile(flat, (-(-size // y.size),))[:size].reshape(shape)
    return fg.pad(flat, ((size - y.size, 0),), 1).reshape(shape)


def like(rng, y, x):
    return _fit(rng, y.to(x.dtype), x.shape)


def _slice(rng, extent):
    def bound():
        return rng.choice([None, None, rng.randint(-extent, extent), min(4, extent // 2)])

    key = slice(bound(), bound(), rng.choice([1, 1, 1, 2, 3, -1, -1, -2]))
    return key if len(range(extent)[key]) or rng.random() < 0.05 else slice(None, None, key.step)


def _indices(rng, y, shape, extent):
    """Indices in range, some of them negative: from data, from a literal, or from arithmetic on positions."""
    kind, shift = rng.randrange(3), rng.choice([0, extent, extent // 2])
    if kind == 0:
        return _fit(rng, y, shape).to(rng.choice([fg.int32, fg.int64])) % extent - shift
    if kind == 1:
        return fg.asarray(np.random.default_rng(rng.getrandbits(32)).integers(-extent, extent, shape))
    if len(shape) == 1 and shape[0] <= extent and rng.random() < 0.6:  # in range only by the extent of the positions
        return fg.arange(shape[0]) * (extent // shape[0]) - shift
    return _ramp(rng, shape, fg.int32) % extent - shift


def _ramp(rng, shape, dtype):
    ramp = fg.zeros(shape, dtype=dtype)
    signs = (1,) if dtype.kind == "uint" else (1, -1)
    for axis, extent in enumerate(shape):
        steps = fg.arange(extent).to(dtype).reshape([n if k == axis else 1 for k, n in enumerate(shape)])
        ramp = (ramp - steps if rng.random() < 0.3 else ramp + steps) * (rng.choice([1, 1, 2, 5]) * rng.choice(signs))
        ramp = rng.choice([ramp, ramp - rng.randint(0, 9), ramp // rng.randint(1, 9), ramp % rng.randint(1, 100)])
    return ramp


def unary(rng, x, y):
    x = _number(x)
    own = [fg.floor, fg.round, fg.isnan, fg.trunc] if x.dtype.is_float else [fg.bitwise_invert, lambda v: v // 3]
    return rng.choice([fg.negative, fg.abs, fg.square, fg.sign, lambda v: v * 3 + 1, lambda v: v > 2, *own])(x)


def binary(rng, x, y):
    x = _number(x)
    functions = [fg.add, fg.add, fg.subtract, fg.multiply, fg.maximum, fg.minimum, fg.less, fg.not_equal]
    if x.dtype.is_integer:
        functions += [fg.bitwise_xor, fg.floor_divide, fg.remainder, fg.bitwise_left_shift, fg.bitwise_right_shift]
    return rng.choice(functions)(x, like(rng, y, x))


def select(rng, x, y):
    return fg.where(_fit(rng, _number(y), x.shape) > 0, x, like(rng, y, x))


def cast(rng, x, y):
    if x.dtype.is_integer and rng.random() < 0.3:
        return fg.bitcast(x, rng.choice([dtype for dtype in INTEGERS + FLOATS if dtype.bits == x.dtype.bits]))
    return x.to(rng.choice(DTYPES))


def ramp(rng, x, y):
    x = _number(x)
    return x + _ramp(rng, x.shape, rng.choice(INTEGERS)).to(x.dtype)


def transpose(rng, x, y):
    return fg.permute_dims(x, tuple(rng.sample(range(x.ndim), x.ndim)))


def reshape(rng, x, y):
    shape, size = [], x.size
    for _ in range(rng.randint(0, 2) if size else 0):
        shape.append(rng.choice([d for d in range(1, min(size, 300) + 1) if size % d == 0]))
        size //= shape[-1]
    return x.reshape(rng.sample([*shape, size], len(shape) + 1))


def broadcast(rng, x, y):
    x = fg.expand_dims(x, rng.randint(0, x.ndim)) if x.ndim < 4 else x
    return fg.broadcast_to(x, [rng.choice([1, 3, 8, 20]) if extent == 1 else extent for extent in x.shape])


def subscript(rng, x, y):
    keys = ([slice(None), _slice(rng, n), _slice(rng, n), *([rng.randrange(n)] if n > 1 else [])] for n in x.shape)
    return x[tuple(map(rng.choice, keys))]


def concat(rng, x, y):
    x, axis = _with_axis(rng, x)
    parts = [x, like(rng, y, x), x[(slice(None),) * axis + (_slice(rng, x.shape[axis]),)]]
    if rng.random() < 0.2:
        return fg.roll(x, rng.randint(-5, 5), axis=axis)
    return fg.concat(rng.sample(parts, rng.randint(2, 3)), axis=axis)


def pad(rng, x, y):
    return fg.pad(x, tuple((rng.choice([0, 0, 1, 4]), rng.choice([0, 0, 3, 8])) for _ in x.shape), 1)


def gather(rng, x, y):
    x, axis = _with_axis(rng, x)
    if not x.size:
        return x
    count = rng.choice([1, 4, 9, x.shape[axis]])
    if rng.random() < 0.5:
        return fg.take(x, _indices(rng, y, rng.choice([(count,), (2, count), ()]), x.shape[axis]), axis=axis)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return fg.take_along_axis(x, _indices(rng, y, shape, x.shape[axis]), axis=axis)


def choose(rng, x, y):
    """Data picks between two tensors, so it decides the guards of the loads but not their offsets."""
    both = fg.stack([x, like(rng, y, x)])
    return fg.take_along_axis(both, _indices(rng, y, (1, *x.shape), 2), axis=0)[0]


def noise(rng, x, y):
    return _integer(x) + fg.random.bits(_fit(rng, _integer(y), ()), x.shape).to(_integer(x).dtype)


def _mixed(a, b):
    return fx.branch(a < b, lambda: a * 3, lambda: a ^ b)


def custom(rng, x, y):
    x = x.to(fg.int32)
    return fg.apply(_mixed, x, like(rng, y, x))


def window(rng, x, y):
    if x.ndim < 2 or min(x.shape[-2:]) < 3 or not x.size:
        return x
    image, stride, padding = _number(x).reshape(1, -1, *x.shape[-2:]), rng.choice([1, 2]), rng.choice([0, 1])
    if rng.random() < 0.5:
        return fg.max_pool(image, 3, stride=stride, padding=padding)
    weight = _fit(rng, y, (rng.choice([1, 5]), image.shape[1], 3, 2))
    return fg.conv(_tiny(image, image.dtype), _tiny(weight, image.dtype), stride=stride, padding=padding) + 0


def _then(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def _last_nonzero(left, right):
    return fg.where(right != 0, right, left)


def _reduced(rng, x, y, axes, keepdims):
    kind = rng.choice(["sum", "sum", "sum", "max", "min", "any", "arg", "ordered", "last"]) if x.size else "sum"
    if kind == "sum":
        return fg.sum(_summable(x), axes, keepdims=keepdims)
    if kind == "arg":
        return rng.choice([fg.argmax, fg.argmin])(x, axes[0], keepdims=keepdims)
    if kind == "ordered":
        x = _integer(x)
        return fg.reduce((x | 1, like(rng, y, x)), _then, (1, 0), axes, keepdims=keepdims)[1]
    if kind == "last":
        return fg.reduce(_integer(x), _last_nonzero, 0, axes, keepdims=keepdims)
    return getattr(fg, kind)(x, axes, keepdims=keepdims)


def reduce(rng, x, y):
    x, axes = _axes(rng, x)
    return _reduced(rng, x, y, axes, rng.random() < 0.5)


def normalise(rng, x, y):
    x, axes = _axes(rng, _number(x))
    for _ in range(rng.randint(1, 2)):
        x = x - _reduced(rng, x, y, axes, True).to(x.dtype)
    return x


def scan(rng, x, y):
    x, axis = _with_axis(rng, x)
    reverse, exclusive, whole = rng.random() < 0.3, rng.random() < 0.3, _integer(x)
    return rng.choice(
        [
            lambda: fg.cumulative_sum(_summable(x), axis, include_initial=exclusive),
            lambda: fg.scan(_summable(x), fg.add, axis, reverse, init=0, exclusive=exclusive),
            lambda: fg.cummax(_number(x), axis, return_indices=True)[1],
            lambda: fg.cummin(_number(x), axis),
            lambda: fg.scan(whole, _last_nonzero, axis, reverse),
            lambda: fg.linear_recurrence(whole | 1, like(rng, y, whole), axis, reverse=reverse),
            lambda: fg.segmented_scan(whole, like(rng, y, whole) % 7 == 0, fg.add, axis, reverse),
        ]
    )()


def iterate(rng, x, y):
    x = _integer(x)
    other, until = like(rng, y, x), rng.choice([None, lambda state: state[0] % 5 == 0])
    state = fg.iterate(lambda s: (s[0] * 3 + other, s[1] + 1), (x, x), max_steps=rng.randint(0, 5), until=until)
    return rng.choice([state[0], state[0] ^ state[1]])


def scatter(rng, x, y):
    x, axis = _with_axis(rng, x)
    combine, extent = rng.choice([None, None, "add", "maximum", "minimum"]), x.shape[axis]
    if not x.size:
        return x
    if combine:
        x, y = (_summable(x), _summable(y.to(_number(x).dtype))) if combine == "add" else (_number(x), y)
    if rng.random() < 0.4:
        key = tuple(_slice(rng, n) for n in x.shape)
    elif combine:
        key = (slice(None),) * axis + (_indices(rng, y, (rng.choice([1, 7, 40]),), extent),)
    else:  # no element twice, since any of the updates could stay
        start = _fit(rng, y, ()).to(fg.int32) % extent
        key = (slice(None),) * axis + ((fg.arange(rng.randint(1, extent)) + start) % extent,)
    return fg.scatter(x, key, like(rng, y, x[key]), combine=combine, repeatable=rng.random() < 0.15)


def dot(rng, x, y):
    x, axis = _with_axis(rng, _number(x))
    other = _fit(rng, y, (x.shape[axis], rng.choice([1, 3, 16, 20, min(x.shape[axis], 130)])))
    return fg.tensordot(_tiny(x, x.dtype), _tiny(other, x.dtype), axes=((axis,), (0,))) + 0  # without a -0.0


def _moderate(rng, x):
    x = _number(x).to(fg.float32)
    x = fg.where(fg.isfinite(x), fg.clip(x, -60, 60) * 0.125, x)
    return x.to(rng.choice([fg.float32, fg.float32, fg.bfloat16]))


def transcendental(rng, x, y):
    x = _moderate(rng, x)
    return rng.choice([fg.exp, fg.tanh, fg.gelu, fg.sigmoid, fg.rsqrt, fg.log, lambda v: v / 3])(x)


def statistics(rng, x, y):
    x, axis = _with_axis(rng, _moderate(rng, x))

    def softmax_then_scan(x, axis):
        return fg.cumulative_sum(fg.softmax(x.to(fg.float32), axis), axis)

    return rng.choice([fg.softmax, fg.log_softmax, fg.logsumexp, fg.var, softmax_then_scan])(x, axis) if x.size else x


EXACT = (
    *(unary, binary, binary, binary, select, cast, ramp, iterate, noise, custom),
    *(transpose, reshape, broadcast, subscript, subscript, concat, pad, gather, choose, window),
    *(reduce, reduce, reduce, normalise, normalise, scan, scan, scatter, dot),
)
INEXACT = (transcendental, statistics)  # their results are only ever outputs
