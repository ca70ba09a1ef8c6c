"""Random operations. Each takes a `Source` and two tensors of any shape and dtype.

They give the same bits in any order of evaluation: floats are summed only as small integers.
"""

import math

import flydsl.compiler as flyc
import flydsl.expr as fx
import flydsl.graph as fg
from tests.support.random_programs.arrays import DTYPES, FLOAT8S, FLOATS, INTEGERS
from tests.support.random_programs.operands import (
    as_integer,
    as_number,
    fit,
    like,
    some_axes,
    some_indices,
    some_ramp,
    some_slice,
    summable,
    tiny,
    with_axis,
)


def _without_nan(x):
    """For what would show a NaN's sign or payload, which are open."""
    return fg.where(fg.isnan(x), 1, x)


def unary(rng, x, y):
    x = as_number(x)
    own = [fg.bitwise_invert, lambda v: v // 3, lambda v: v**3]
    if x.dtype.is_float:
        own = [fg.floor, fg.ceil, fg.round, fg.trunc, fg.isnan, fg.isinf, lambda v: fg.signbit(_without_nan(v))]
    return rng.choice([fg.negative, fg.abs, fg.square, fg.sign, lambda v: v * 3 + 1, lambda v: v > 2, *own])(x)


def binary(rng, x, y):
    x = as_number(x)
    functions = [fg.add, fg.add, fg.subtract, fg.multiply, fg.maximum, fg.minimum, fg.remainder, fg.fmod]
    functions += rng.sample([fg.less, fg.less_equal, fg.greater_equal, fg.equal, fg.not_equal, fg.logical_xor], 2)
    if x.dtype.is_integer:
        functions += [fg.bitwise_xor, fg.bitwise_and, fg.bitwise_left_shift, fg.bitwise_right_shift]
        functions += [fg.floor_divide, fg.trunc_divide, lambda a, b: a ** (b & 7)]
    else:
        functions += [lambda a, b: fg.copysign(a, _without_nan(b)), lambda a, b: fg.fma(a, b, a)]
    return rng.choice(functions)(x, like(rng, y, x))


def select(rng, x, y):
    return fg.where(fit(rng, as_number(y), x.shape) > 0, x, like(rng, y, x))


def cast(rng, x, y):
    if x.dtype in INTEGERS + FLOATS and rng.random() < 0.3:
        alike = [dtype for dtype in INTEGERS + FLOATS + FLOAT8S if dtype.bits == x.dtype.bits]
        return fg.bitcast(_without_nan(x) if x.dtype.is_float else x, rng.choice(alike))
    return x.to(rng.choice(DTYPES))


def ramp(rng, x, y):
    x = as_number(x)
    return x + some_ramp(rng, x.shape, rng.choice(INTEGERS)).to(x.dtype)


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
    keys = (
        [slice(None), some_slice(rng, n), some_slice(rng, n), *([rng.randrange(n)] if n > 1 else [])] for n in x.shape
    )
    return x[tuple(map(rng.choice, keys))]


def concat(rng, x, y):
    x, axis = with_axis(rng, x)
    parts = [x, like(rng, y, x), x[(slice(None),) * axis + (some_slice(rng, x.shape[axis]),)]]
    if rng.random() < 0.2:
        return fg.roll(x, rng.randint(-5, 5), axis=axis)
    return fg.concat(rng.sample(parts, rng.randint(2, 3)), axis=axis)


def pad(rng, x, y):
    widths = tuple((rng.choice([0, 0, 1, 4]), rng.choice([0, 0, 3, 8])) for _ in x.shape)
    return fg.pad(x, widths, rng.choice([0, 1, *[-math.inf, math.nan, -0.0] * (x.dtype in FLOATS)]))


def gather(rng, x, y):
    x, axis = with_axis(rng, x)
    if not x.size:
        return x
    count = rng.choice([1, 4, 9, x.shape[axis]])
    if rng.random() < 0.5:
        return fg.take(x, some_indices(rng, y, rng.choice([(count,), (2, count), ()]), x.shape[axis]), axis=axis)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return fg.take_along_axis(x, some_indices(rng, y, shape, x.shape[axis]), axis=axis)


def choose(rng, x, y):
    """Data picks between two tensors, so it decides the guards of the loads but not their offsets."""
    both = fg.stack([x, like(rng, y, x)])
    return fg.take_along_axis(both, some_indices(rng, y, (1, *x.shape), 2), axis=0)[0]


def noise(rng, x, y):
    if x.dtype in FLOATS:
        return x + fg.random.uniform(fit(rng, as_integer(y), ()), x.shape, dtype=x.dtype)
    return as_integer(x) + fg.random.bits(fit(rng, as_integer(y), ()), x.shape).to(as_integer(x).dtype)


def _mixed(a, b):
    return fx.branch(a < b, lambda: a * 3, lambda: a ^ b)


def custom(rng, x, y):
    x = x.to(fg.int32)
    return fg.apply(_mixed, x, like(rng, y, x)) if x.size < 3000 else x  # the reference calls it for each element


@flyc.kernel
def _mirror_kernel(x, out, copy, size):
    at = fx.block_idx.x * 64 + fx.thread_idx.x
    if at < size:
        fx.get_iter(out)[at] = fx.get_iter(x)[size - 1 - at]
        fx.get_iter(copy)[at] = fx.get_iter(x)[at]


@flyc.jit
def _mirror(x: fx.Tensor, size: fx.Int32, out: fx.Tensor, copy: fx.Tensor, stream: fx.Stream = None):
    _mirror_kernel(x, out, copy, size).launch(grid=(size + 63) // 64, block=64, stream=stream)


def launch(rng, x, y):
    if not x.size:
        return x
    mirrored, copy = fg.kernel_call(_mirror, x, x.size, out=(fg.spec(x.shape, x.dtype),) * 2)
    return rng.choice([mirrored, mirrored, fg.stack([copy, mirrored])])


def window(rng, x, y):
    if x.ndim < 2 or min(x.shape[-2:]) < 3 or not x.size:
        return x
    image, stride, padding = as_number(x).reshape(1, -1, *x.shape[-2:]), rng.choice([1, 2]), rng.choice([0, 1])
    if rng.random() < 0.5:
        return fg.max_pool(image, 3, stride=stride, padding=padding)
    groups = rng.choice([1, image.shape[1]])
    weight = fit(rng, y, (rng.choice([1, 5]) * groups, image.shape[1] // groups, 3, 2))
    options = {"stride": stride, "padding": padding, "groups": groups, "dilation": (1, rng.choice([1, 2]))}
    return fg.conv(tiny(image, image.dtype), tiny(weight, image.dtype), **options) + 0


def convolve(rng, x, y):
    """Dense or grouped, forwards or transposed, with enough channels for an `im2col`."""
    dtype, groups = rng.choice([fg.float16, fg.bfloat16, fg.float32]), rng.choice([1, 1, 2])
    inner, outer = rng.choice([4, 8, 16]), rng.choice([3, 8])
    image = tiny(fit(rng, x, (rng.choice([1, 2]), groups * inner, 5, rng.choice([4, 7]))), dtype)
    options = {"stride": rng.choice([1, 2]), "padding": rng.choice([0, 1]), "groups": groups}
    if rng.random() < 0.3:
        return fg.conv_transpose(image, tiny(fit(rng, y, (groups * inner, outer, 3, 2)), dtype), **options) + 0
    return fg.conv(image, tiny(fit(rng, y, (groups * outer, inner, 3, 2)), dtype), **options) + 0


def _then(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def _last_nonzero(left, right):
    return fg.where(right != 0, right, left)


def _factors(x):
    x = as_number(x)
    return fg.sign(x) if x.dtype.is_float else x | 1


def _reduced(rng, x, y, axes, keepdims):
    kinds = ["sum", "sum", "sum", "sum", "prod", "max", "min", "any", "all", "arg", "ordered", "last"]
    kind = rng.choice(kinds) if x.size else "sum"
    if kind == "prod":
        return fg.prod(_factors(x), axes, keepdims=keepdims)
    if kind == "sum":
        return fg.sum(summable(x), axes, keepdims=keepdims)
    if kind == "arg":
        return rng.choice([fg.argmax, fg.argmin])(x, axes[0], keepdims=keepdims)
    if kind == "ordered":
        x = as_integer(x)
        return fg.reduce((x | 1, like(rng, y, x)), _then, (1, 0), axes, keepdims=keepdims)[1]
    if kind == "last":
        return fg.reduce(as_integer(x), _last_nonzero, 0, axes, keepdims=keepdims)
    return getattr(fg, kind)(x, axes, keepdims=keepdims)


def reduce(rng, x, y):
    x, axes = some_axes(rng, x)
    return _reduced(rng, x, y, axes, rng.random() < 0.5)


def normalise(rng, x, y):
    x, axes = some_axes(rng, as_number(x))
    for _ in range(rng.randint(1, 2)):
        x = x - _reduced(rng, x, y, axes, True).to(x.dtype)
    return x


def scan(rng, x, y):
    x, axis = with_axis(rng, x)
    reverse, exclusive, whole = rng.random() < 0.3, rng.random() < 0.3, as_integer(x)
    return rng.choice(
        [
            lambda: fg.cumulative_sum(summable(x), axis, include_initial=exclusive),
            lambda: fg.scan(summable(x), fg.add, axis, reverse, init=0, exclusive=exclusive),
            lambda: fg.cummax(as_number(x), axis, return_indices=True)[1],
            lambda: fg.cumulative_prod(_factors(x), axis),
            lambda: fg.cummin(as_number(x), axis),
            lambda: fg.scan(whole, _last_nonzero, axis, reverse),
            lambda: fg.linear_recurrence(whole | 1, like(rng, y, whole), axis, reverse=reverse),
            lambda: fg.segmented_scan(whole, like(rng, y, whole) % 7 == 0, fg.add, axis, reverse),
        ]
    )()


def iterate(rng, x, y):
    x = as_number(x)
    other, until = like(rng, y, x), rng.choice([None, lambda state: state[0] % 5 == 0, lambda state: state[0] > 40])
    state = fg.iterate(lambda s: (abs(s[0] * 3) + other, s[1] + 1), (x, x), max_steps=rng.randint(0, 5), until=until)
    return rng.choice([state[0], state[0] - state[1]])


def scatter(rng, x, y):
    x, axis = with_axis(rng, x)
    combine, extent = rng.choice([None, None, "add", "maximum", "minimum"]), x.shape[axis]
    if not x.size:
        return x
    if combine:
        x, y = (summable(x), summable(y.to(as_number(x).dtype))) if combine == "add" else (as_number(x), y)
    if combine and rng.random() < 0.25:
        places = some_indices(rng, y, (*x.shape[:axis], rng.choice([1, 3]), *x.shape[axis + 1 :]), extent)
        return fg.put_along_axis(x, places, fit(rng, y.to(x.dtype), places.shape), axis, combine=combine)
    if rng.random() < 0.4:
        key = tuple(some_slice(rng, n) for n in x.shape)
    elif combine:
        key = (slice(None),) * axis + (some_indices(rng, y, (rng.choice([1, 7, 40]),), extent),)
    else:  # no element twice, since any of the updates could stay
        start = fit(rng, y, ()).to(fg.int32) % extent
        key = (slice(None),) * axis + ((fg.arange(rng.randint(1, extent)) + start) % extent,)
    return fg.scatter(x, key, like(rng, y, x[key]), combine=combine, repeatable=rng.random() < 0.15)


def sort(rng, x, y):
    x, axis = with_axis(rng, x)
    k = rng.choice([x.shape[axis], rng.randint(0, x.shape[axis]), min(x.shape[axis], 3)])
    if k and rng.random() < 0.3:
        values, indices = rng.choice([fg.kthvalue(x, k, axis), fg.median(x, axis, return_indices=True)])
    else:
        values, indices = fg.top_k(x, k, axis, largest=rng.random() < 0.5)
    values = as_number(values) + 0  # either zero may stand for the other, where the indices are unused
    return rng.choice([values, indices, values + indices.to(values.dtype)])


def grouped(rng, x, y):
    dtype, groups = rng.choice([fg.float16, fg.bfloat16, fg.bfloat16, fg.float32]), rng.choice([1, 3, 5])
    m, n, k = (rng.choice([8, 16, 64, 72, 136, rng.randint(1, 140)]) for _ in range(3))
    shapes, length = rng.choice([(((m, k), (groups, k, n)), m), (((groups, m, k), (k, n)), n), (((m, k), (k, n)), k)])

    def operand(z, shape):
        if is_transposed := rng.random() < 0.5:
            shape = (*shape[:-2], shape[-1], shape[-2])
        z = tiny(fit(rng, z, shape), dtype) if rng.random() < 0.3 else rng.input(shape, dtype, values="tiny")
        return z.mT if is_transposed else z

    ends = fg.sort(fit(rng, y, (groups,)).to(fg.int32) * 7 % (length + 1))
    return fg.grouped_matmul(*map(operand, (x, y), shapes), ends) + 0


def scaled(rng, x, y):
    m, n, k = rng.choice([5, 72, 136]), rng.choice([16, 136]), rng.choice([128, 272, rng.randint(1, 200)])
    a, b = (rng.input((rows, k), fg.float8_e4m3fn, values="tiny") for rows in (m, n))
    height, width, steps = rng.choice([1, 128]), rng.choice([1, 128, 128, 128]), -(-k // 128)
    scales = (
        as_integer(fit(rng, z, shape)) % 2 + 1
        for z, shape in ((x, (-(-m // height), steps)), (y, (steps, -(-n // width))))
    )
    blocks = {"block1": (height, 128), "block2": (128, width)}
    return fg.scaled_matmul(a, b.mT, *(z.to(fg.float32) for z in scales), **blocks, out_dtype=fg.float32) + 0


def dot(rng, x, y):
    x, axis = with_axis(rng, as_number(x))
    other = fit(rng, y, (x.shape[axis], rng.choice([1, 3, 16, 20, min(x.shape[axis], 130)])))
    return fg.tensordot(tiny(x, x.dtype), tiny(other, x.dtype), axes=((axis,), (0,))) + 0  # without a -0.0


def matmul(rng, x, y):
    """Matrices that suit the matrix units, straight from memory or behind a prologue."""
    narrow = [fg.float16, fg.bfloat16] * 3 + [fg.int8, fg.uint8, rng.choice(FLOAT8S), rng.choice(FLOAT8S)]
    dtype, batch = rng.choice([*narrow, fg.float32, fg.float32, fg.float64]), rng.choice([(), (), (), (2,)])
    m, n, k = (rng.choice([8, 16, 32, 64, 64, 72, 128, rng.randint(1, 140)]) for _ in range(3))
    options = {"out_dtype": fg.int32} if dtype.is_integer else {}
    if dtype == fg.float32 and rng.random() < 0.5:
        options["precision"] = "tf32"

    def operand(z, shape):
        return tiny(fit(rng, z, shape), dtype) if rng.random() < 0.25 else rng.input(shape, dtype, values="tiny")

    def times(z):
        axes = tuple(range(len(batch)))
        contract = ((len(batch) + 1,), (len(batch) + transposed,))
        b = operand(z, (*batch, *((n, k) if transposed else (k, n))))
        return fg.dot_general(a, b, contract, (axes, axes), **options) + 0

    a, transposed = operand(x, (*batch, m, k)), rng.randrange(2)
    return fg.maximum(times(y), times(x)) if rng.random() < 0.2 else times(y)


def pull_back(rng, x, y):
    """The graph of a gradient, which is made of what no other operation here puts together."""
    x, linear = tiny(x, fg.float32), rng.sample([transpose, reshape, broadcast, subscript, concat, pad, gather], 2)
    result, back = fg.vjp(lambda x: linear[0](rng, linear[1](rng, x, y), y), x)
    return back(tiny(fit(rng, y, result.shape), fg.float32))[0] + 0 if result.size <= 4 * x.size + 100 else x


EXACT = (
    *(unary, binary, binary, binary, select, cast, ramp, iterate, noise, custom, launch),
    *(transpose, reshape, broadcast, subscript, subscript, concat, pad, gather, choose, window, pull_back),
    *(
        reduce,
        reduce,
        reduce,
        normalise,
        normalise,
        scan,
        scan,
        sort,
        sort,
        scatter,
        dot,
        matmul,
        grouped,
        scaled,
        convolve,
    ),
)
