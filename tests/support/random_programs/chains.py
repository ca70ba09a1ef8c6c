"""Random chains of dots and row reductions, and schedules that put them in one kernel. All their sums are exact."""

import flydsl.graph as fg
from flydsl.schedule import MmaTile

LINK = "link"  # the names of a chain's stages start so
_WIDTHS = (8, 16, 24, 32, 64, 64, 72, 128, 128, 192, 320, 392)
_FIELDS = {
    "bm": (64, 64, 128),
    "bn": (32, 64, 64, 128),
    "bk": (16, 32, 64),
    "stages": (1, 2, 3),
    "warps_m": (2, 4, 4),
    "warps_n": (1, 1, 2),
    "cluster": (1, 2),
    "blocks": (2, 6),
    "sweep": (1, 2),
    "group": (1, 2),
    "turns": (2,),
    "producer_warps": (0, 4),
}


class _Chain:
    """Each method takes the rows so far, which hold small whole numbers, and returns new ones."""

    def __init__(self, rng):
        self.rng, self.count, self.name = rng, 0, f"{LINK}{rng.getrandbits(24)}"
        self.dtype = rng.choice([fg.bfloat16, fg.float16] * 4 + [fg.float32])
        self.batch = rng.choice([(), (), (2,)])
        self.rows = (*self.batch, rng.choice([16, 64, 72, rng.randint(2, 140)]))
        self.first = self.input(*self.rows, self.width())

    def width(self):
        return self.rng.choice([*_WIDTHS, self.rng.randint(1, 140)])

    def input(self, *shape):
        return self.rng.input(shape, self.dtype, plain=self.rng.random() < 0.7, values="tiny")

    def named(self, x):
        self.count += 1
        return x.named(f"{self.name}_{self.count}")

    def small(self, x):
        """What follows stays exact. Most infinities and NaNs end here, or the next dot would spread them everywhere."""
        rest = x - fg.floor(x * 0.125) * 8 - 3
        return rest if self.rng.random() < 0.1 else fg.where(fg.isfinite(x), rest, 1)

    def times(self, x, n):
        rng, k = self.rng, x.shape[-1]
        batch = self.batch if rng.random() < 0.3 else ()
        b = self.input(*batch, n, k).mT if rng.random() < 0.6 else self.input(*batch, k, n)
        options = {"precision": "tf32"} if self.dtype == fg.float32 else {}
        return self.named(fg.matmul(x, fg.maximum(b, -2) if rng.random() < 0.1 else b, **options))

    def dot(self, x):
        y = self.times(x, n := self.width())
        return self.small(y + self.input(n) if self.rng.random() < 0.5 else y)

    def second_dot(self, x):
        other = self.rng.choice([self.first, self.input(*self.rows, self.width())])
        return self.small(x + self.times(other, x.shape[-1]))

    def add(self, x):
        shapes = [x.shape, x.shape, x.shape[-2:], (*x.shape[:-1], 1)]
        return self.small(x + self.input(*self.rng.choice(shapes)))

    def centre(self, x):
        function = self.rng.choice([fg.sum, fg.sum, fg.max, fg.min, fg.argmax])
        return self.small(x - self.named(function(x.to(fg.float32), -1, keepdims=True)).to(x.dtype))

    def _heads(self, x):
        size = self.rng.choice([n for n in (2, 16, 32, 64, 64, x.shape[-1]) if x.shape[-1] % n == 0])
        return x.reshape(*x.shape[:-1], -1, size)

    def centre_heads(self, x):
        return self.centre(self._heads(x)).reshape(x.shape)

    def rotate(self, x):
        heads = self._heads(x)
        turned = fg.roll(heads, heads.shape[-1] // 2, -1) if self.rng.random() < 0.8 else fg.flip(heads, -1)
        return self.small(x + 2 * turned.reshape(x.shape))

    def gate(self, x):
        half = x.shape[-1] // 2
        keys = self.rng.choice([(slice(half), slice(half, 2 * half)), (slice(0, 2 * half, 2), slice(1, None, 2))])
        return self.small(x[..., keys[0]] * x[..., keys[1]]) if half else x

    def skip(self, x):
        return fg.concat([x, self.first], -1)

    def write(self, x):
        places = (fg.arange(x.shape[0]) + self.rng.input((), fg.int32, values="tiny")) % (x.shape[0] + 3)
        return fg.scatter(self.input(x.shape[0] + 3, *x.shape[1:]), (places,), x)


def chain(rng, x, y):
    """It makes its own inputs, since few others suit the matrix units."""
    made = _Chain(rng)
    kinds = [made.dot, made.dot, made.dot, made.second_dot, made.add, made.centre, made.centre, made.centre_heads]
    kinds += [made.rotate, made.gate, made.skip]
    steps = [made.centre] * (rng.random() < 0.2) + [made.dot, *rng.choices(kinds, k=rng.choice([1, 1, 2, 2, 3]))]
    x = made.first
    for step in steps:
        x = step(x)
    x = x + 0  # without a -0.0
    return made.named(made.write(x) if rng.random() < 0.1 else x)


def schedule_chain(rng, s, log):
    """Puts the last stages of a chain in one kernel, if the graph has any."""
    names = [name for name in s if name.startswith(LINK)]
    if len(names) < 2:
        return False
    *others, last = names[rng.choice([0, 0, 0, rng.randrange(len(names) - 1)]) :]
    fields = {name: rng.choice(values) for name, values in _FIELDS.items() if rng.random() < 0.17}
    log.append(f"{last}.compute_with{tuple(others)}.plan({fields})")
    s[last].compute_with(*others)
    if fields:
        s[last].plan(MmaTile(**fields))
    return True
