"""A random case as plain data, the graph that it stands for, and the smaller cases near it."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

import flydsl.graph as fg
from flydsl.runtime.arrays.description import describe
from flydsl.schedule.ir.buffers import dense
from tests.support.random_programs import inexact, operations
from tests.support.random_programs.arrays import DTYPES, MOST_ELEMENTS, random_array, random_shape
from tests.support.random_programs.chains import chain
from tests.support.random_programs.loops import any_loop, matrix_loop
from tests.support.random_programs.operands import Source, like

_LOOPS = (any_loop, matrix_loop)
OPERATIONS = {operation.__name__: operation for operation in (*operations.EXACT, chain, *_LOOPS, *inexact.LAST)}
CHAINS = 16  # one in so many seeds is a chain of dots, and another one has a loop


class Input(NamedTuple):
    seed: int
    shape: tuple
    dtype: str
    plain: bool = False


class Step(NamedTuple):
    """Values are numbered from the inputs on. Without an operation, the step passes on `x`."""

    operation: str | None
    seed: int
    x: int
    y: int


class Result(NamedTuple):
    value: int
    place: str = "new"  # or "permuted" in memory, "donated" into an input, or "given" an array of any layout
    inexact: str | None = None  # a last operation, whose result is compared with a tolerance
    seed: int = 0


@dataclass(frozen=True)
class Case:
    inputs: tuple
    steps: tuple
    results: tuple
    schedule: int | None = None
    launch_bytes: int | None = None  # with cheap launches, small tensors take the paths of large ones
    wide: bool = False  # 64-bit indices and grids cut into several launches, as huge tensors have

    def build(self):
        """The graph, an array for each of its inputs, and the memory behind each array."""
        made = []

        def add_input(seed, shape, dtype, plain=False, values="any"):
            made.append(random_array(seed, shape, dtype, plain, values))
            spec = describe(made[-1][0], "array")
            return graph.input(f"x{len(made)}", shape, dtype, strides=spec.strides, alignment=spec.alignment)

        with fg.Graph("random") as graph:
            values = [add_input(seed, shape, getattr(fg, dtype), plain) for seed, shape, dtype, plain in self.inputs]
            free = [x for x, (array, _) in zip(values, made, strict=True) if array.flags.writeable]
            for operation, seed, x, y in self.steps:
                value = operation and OPERATIONS[operation](Source(seed, add_input), values[x], values[y])
                values.append(value if operation and value.size <= 2 * MOST_ELEMENTS else values[x])
            for number, place, last, seed in self.results:
                rng, value, options = Source(seed, add_input), values[number], {}
                value = OPERATIONS[last](rng, value, value) if last else value
                if place == "donated" and free and not last:
                    options["into"] = free.pop(rng.randrange(len(free)))
                    value = like(rng, value, options["into"])
                elif place == "given":
                    given = add_input(seed, value.shape, value.dtype)
                    options["into"] = given if made[-1][0].flags.writeable else None
                elif place == "permuted":
                    options["strides"] = dense(value.shape, rng.sample(range(value.ndim), value.ndim))
                graph.output(value, **options)
        return graph.function, *zip(*made, strict=True)

    def rounded(self):
        """The values downstream of a transcendental step. The reference cannot judge them; another schedule can."""
        found = set()
        for number, step in enumerate(self.steps, len(self.inputs)):
            if step.operation == "transcendental" or step.x in found or (step.operation and step.y in found):
                found.add(number)
        return found

    def smaller(self):
        for name, plain in (("schedule", None), ("launch_bytes", None), ("wide", False)):
            yield replace(self, **{name: plain})
        for k, result in enumerate(self.results):
            if len(self.results) > 1:
                yield replace(self, results=self.results[:k] + self.results[k + 1 :])
            yield self._with("results", k, result._replace(place="new"))
            yield self._with("results", k, result._replace(inexact=None))
        for k, step in reversed(list(enumerate(self.steps))):
            if step.operation:
                yield self._with("steps", k, step._replace(operation=None))
                yield self._with("steps", k, step._replace(y=0))
        for k, each in enumerate(self.inputs):
            yield self._with("inputs", k, each._replace(plain=True))
            yield self._with("inputs", k, each._replace(dtype="int32"))

    def _with(self, name, k, item):
        items = getattr(self, name)
        return replace(self, **{name: (*items[:k], item, *items[k + 1 :])})


def random_chain_case(seed):
    """A chain of dots, and at times one more operation after it."""
    rng = random.Random(seed)
    steps = [Step("chain", rng.getrandbits(32), 0, 0)]
    steps += [Step(rng.choice(operations.EXACT).__name__, rng.getrandbits(32), 1, 0)] * (rng.random() < 0.25)
    result = Result(len(steps), rng.choice(["new", "new", "permuted", "given"]), None, rng.getrandbits(32))
    schedule = rng.getrandbits(32) if rng.random() < 0.85 else None
    return Case((Input(seed, (3,), "int32"),), tuple(steps), (result,), schedule, wide=rng.random() < 0.1)


def random_loop_case(seed):
    """A loop, and at times an operation before it and one after it."""
    rng = random.Random(seed)
    inputs = tuple(Input(rng.getrandbits(32), random_shape(rng), rng.choice(DTYPES).name) for _ in range(2))
    before, after = (rng.choice(operations.EXACT).__name__ if rng.random() < 0.25 else None for _ in range(2))
    names = (before, _LOOPS[rng.randrange(2)].__name__, after)
    steps = tuple(Step(name, rng.getrandbits(32), x, 1) for name, x in zip(names, (0, 2, 3), strict=True))
    result = Result(4, rng.choice(["new", "new", "permuted", "donated", "given"]), None, rng.getrandbits(32))
    return Case(inputs, steps, (result,), rng.getrandbits(32) if rng.random() < 0.7 else None, wide=rng.random() < 0.1)


def random_case(seed):
    if seed % CHAINS == CHAINS - 2:
        return random_loop_case(seed)
    if seed % CHAINS == CHAINS - 1:
        return random_chain_case(seed)
    rng, inputs, steps = random.Random(seed), [], []
    for _ in range(rng.randint(1, 3)):
        fresh = Input(rng.getrandbits(32), random_shape(rng), rng.choice(DTYPES).name)
        inputs.append(inputs[0]._replace(seed=fresh.seed) if inputs and rng.random() < 0.6 else fresh)
    # A few kinds of operation at a time meet each other in more ways than all of them together would.
    kinds = rng.sample(operations.EXACT, rng.choice([2, 4, 8, 20]))
    rounds = rng.random() < 0.1
    kinds += [inexact.transcendental] * (1 + len(kinds) // 3) * rounds
    count = len(inputs)
    for _ in range(rng.choice([1, 2, 3, 4, 5, 6, 8, 12])):
        x = rng.choice([count - 1, count - 1, rng.randrange(count)])
        steps.append(Step(rng.choice(kinds).__name__, rng.getrandbits(32), x, rng.randrange(count)))
        count += 1
    results = []
    for value in [count - 1, *(rng.randrange(count) for _ in range(rng.choice([0, 0, 1, 2, 3])))]:
        last = rng.choice(inexact.LAST).__name__ if rng.random() < 0.15 else None
        place = rng.choice(["new", "new", "permuted", "donated", "donated", "given"])
        results.append(Result(value, place, last, rng.getrandbits(32)))
    schedule = rng.getrandbits(32) if rounds or rng.random() < 0.65 else None
    return Case(tuple(inputs), tuple(steps), tuple(results), schedule, rng.choice([None, 0, 2000]), rng.random() < 0.15)
