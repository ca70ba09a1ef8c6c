"""Random loops with tensor state, and schedules for them. All their arithmetic is exact."""

import math

import flydsl.graph as fg
from flydsl.schedule import StateLoop
from tests.support.random_programs import operations as op
from tests.support.random_programs.operands import Source, fit, like, tiny

_IN_A_BLOCK = (op.unary, op.binary, op.binary, op.select, op.cast, op.ramp, op.iterate, op.transpose, op.reshape)
_IN_A_BLOCK += (op.broadcast, op.subscript, op.concat, op.pad, op.gather, op.reduce, op.normalise, op.scan, op.dot)
_ANYWHERE = (*_IN_A_BLOCK, op.scatter, op.sort, op.convolve, op.launch, op.custom, op.window, op.pull_back)
_SIDES = (1, 5, 8, 16, 16, 24, 32, 32, 48, 64)


def _run(rng, step, first, sequences, length):
    """The steps may lie along any axis that the sequences and the `y` all have."""
    axis = rng.choice([0, 0, -1])
    sequences = [fg.moveaxis(x, 0, axis) for x in sequences]
    state, ys = fg.loop(step, first, sequences, length=length, axis=axis, reverse=rng.random() < 0.3)
    return rng.choice([*state, ys, ys])


def any_loop(rng, x, y):
    """Its body is made of the other operations."""
    length, kinds = rng.choice([1, 2, 3, 4]), _ANYWHERE if rng.random() < 0.2 else _IN_A_BLOCK
    first = [x, y][: rng.choice([0, 1, 1, 1, 2])]
    sequences = [rng.input((length, *z.shape), z.dtype) for z in rng.sample([x, y], rng.choice([1, 1, 2]))]

    def step(state, slices):
        values = [y, *slices, *state]
        for operation in rng.choices(kinds, k=rng.randint(1, 4)):
            inner = Source(rng.getrandbits(32), None)
            value = operation(inner, rng.choice([values[-1], rng.choice(values)]), rng.choice(values))
            values += [value] * (0 < value.size <= 4 * max(x.size, y.size, 64))
        return [like(rng, rng.choice(values[-2:]), part) for part in state], values[-1]

    return _run(rng, step, first, sequences, length) if x.size and y.size else x


def matrix_loop(rng, x, y):
    """Its state is a batch of matrices, which dots, reductions and scans pass among the matrix units' layouts."""
    dtype, batch = rng.choice([fg.bfloat16, fg.float16] * 2 + [fg.float32, fg.int8]), rng.choice([(), (2,), (2, 3)])
    wide, length = fg.int32 if dtype.is_integer else fg.float32, rng.choice([1, 2, 3])
    m, n, k = (rng.choice(_SIDES) for _ in range(3))
    sequences = [rng.input((length, *batch, *shape), dtype, values="tiny") for shape in ((m, k), (k, n))]
    weight = rng.input((n, n), dtype, values="tiny")

    def small(z):
        return (z.to(fg.int32) % 7 - 3).to(dtype)

    def times(a, b):
        return fg.matmul(small(a), small(b), out_dtype=wide) + 0

    def step(state, slices):
        a, b = slices
        links = [
            lambda z: z + times(a, b),
            lambda z: times(z, weight),
            lambda z: times(z, weight.mT),
            lambda z: times(fg.tril(times(z, b.mT)), b),
            lambda z: times(a, times(a.mT, z)),
            lambda z: times(weight, z.mT).mT,
            lambda z: z - fg.max(z, axis=rng.choice([-1, -2]), keepdims=True),
            lambda z: z + fg.sum(small(z), axis=rng.choice([-1, -2, (-1, -2)]), keepdims=True).to(wide),
            lambda z: fg.cumulative_sum(small(z).to(wide), axis=rng.choice([-1, -2])).to(wide),
            lambda z: z * small(b[..., :1, :]) + 0,
            lambda z: fg.take_along_axis(z, a[..., :1].to(fg.int32) % n, -1) + z,
        ]
        values = [*state] or [times(a, b)]
        for link in rng.choices(links, k=rng.randint(1, 4)):
            values.append(link(values[-1]))
        result = rng.choice(values[1:])
        return [small(values[-1]).to(wide) for _ in state], rng.choice([result, small(result), small(result).mT])

    first = [tiny(fit(rng, x, (*batch, m, n)), wide)] * (rng.random() < 0.85)
    return _run(rng, step, first, sequences, length)


def schedule_loops(rng, s, log):
    """Pins some fields of each loop that runs on the chip. Returns whether there is any."""
    stages = {stage.value.node: stage for stage in s.all("loop")}
    for node, stage in stages.items():
        body = node.attrs["body"]
        values = body.inputs[: node.attrs["carried"]] or [output.value for output in body.outputs]
        shape = max((value.shape for value in values), key=math.prod)
        tile = tuple(rng.choice([n, n, n, math.gcd(n, rng.choice([1, 2, 8, 16]))]) for n in shape)
        options = {"threads": rng.choice([32, 64, 64, 128, 256]), "tile": tile, "prefetch": rng.random() < 0.5}
        fields = {name: value for name, value in options.items() if rng.random() < 0.6}
        log.append(f"{stage.name}.plan({fields})")
        stage.plan(StateLoop(**fields))
    return bool(stages)
