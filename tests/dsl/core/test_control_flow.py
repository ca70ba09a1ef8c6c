"""Rewritten control flow gives each thread what plain Python gives for its index."""

import linecache
import random
import traceback
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, KernelFault, TraceError
from flydsl.expr import const_expr, range_constexpr
from tests.support.one_kernel import compiled, run, traced
from tests.support.targets import ISAS

THREADS = 24
PROGRAMS = []
Pair = namedtuple("Pair", "low high")


def program(function):
    PROGRAMS.append(function)
    return function


def as_kernel(function):
    helper = flyc.jit(function)

    def body(out):
        out[fx.thread_idx.x] = helper(fx.thread_idx.x)

    return body


def on_device(function, dtype=np.int64):
    out = np.full(THREADS, -77, dtype)
    run(as_kernel(function), out, block=THREADS)
    return out.tolist()


@program
def elif_chain(t):
    if t < 3:
        x = 1
    elif t < 7:
        x = t * 2
    elif t % 2:
        x = -t
    else:
        x = 9
    return x


@program
def membership(t):
    found = [t in (1, 5), t not in {2, 3}, t in {4: "a"}, t in [t * 2, None], t in range(20, 3, -4), 7 in (t, 0)]
    found += [t in [None], t in range(0), 0 < t in {0, 6}, "a" in "abc", t in {1: 9}.values(), t * 0.5 in range(3)]
    return sum(bit * 2**k for k, bit in enumerate(found))


@program
def a_flag_tested_by_identity(t):
    flag = False
    if t % 3 == 0:
        flag = True
    return (flag is True) + 2 * (flag is not False) + 4 * (flag is False) + 8 * (t is True)


@program
def early_returns(t):
    if t == 2:
        return 100
    x = t + 1
    if t > 4:
        if t > 9:
            return x * 3
        y = 5
    else:
        y = 6
    return x + y


@program
def return_from_nested_loops(t):
    for i in range(t):
        for j in range(i):
            if i * j == 12:
                return 100 * i + j
    return -1


@program
def return_from_endless_loop(t):
    while True:
        t += 3
        if t % 7 == 0:
            return t


@program
def break_continue_else(t):
    total = 0
    for i in range(t):
        if i % 3 == 0:
            continue
        if i * i > 100:
            break
        total += i
    else:
        total += 1000
    return total


@program
def collatz(t):
    n, steps = t + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
        if steps == 18:
            break
    else:
        steps = -steps
    return steps


@program
def walrus_in_while(t):
    total = 0
    while (half := t // 2) > 0:
        total, t = total + half, half
    return total


@program
def negative_step(t):
    total = 0
    for i in range(t, 0, -1):
        total = total * 2 + i
    return total


@program
def run_time_step(t):
    total = 0
    for i in range(t - 9, 4, (t % 7 - 3) | 1):
        total = total * 3 + i
    return total


@program
def bounds_near_the_largest_int32(t):
    count = 0
    for _ in range(2**31 - 1 - t * 100, 2**31 - 1, 1000):
        count += 1
    return count


@program
def loop_variable_outlives_the_loop(t):
    i = -5
    for i in range(2, t, 3):  # noqa: B007
        pass
    return i


@program
def run_time_break_in_unrolled_loop(t):
    total, weights = 0, [3, 5, 7, 11]
    for k in range_constexpr(4):
        if t % 5 == k:
            break
        if t % 2 and k == 1:
            continue
        total += weights[k]
    return total * 10 + k


@program
def static_jumps_stay_python(t):
    chosen = []
    for k in range_constexpr(10):
        if k == 1:
            continue
        if const_expr(k == 4):
            break
        chosen.append(k)
    n = 0
    while const_expr(n < 9):
        n += 1
        if n == 2:
            break
    return t * len(chosen) + chosen[n]


@program
def range_inside_a_python_loop(t):
    total = 0
    for row in ([1, 2], [3, 4]):
        for i in range(2):
            total += row[i]
        for i in range(t):
            total += i
    return total


@program
def logic(t):
    a = 1 if t > 2 and not t > 10 else 0
    b = 2 if t == 0 or (t % 4 and 24 // t > 2) else 0
    c = 4 if 3 <= t < 20 != t + 10 else 0
    return a + b + c + (None or 8) + (0 and t)  # noqa: SIM222, SIM223


@program
def containers_are_rebuilt(t):
    x, named, record = [t, t], {"a": 1, "b": (t, 2)}, Pair(0, t)
    if t < 2:
        x = [v + 10 for v in x]
        named = {"b": (5, t), "a": t}
    for i in range(t):
        record = Pair(record.high, record.low + i)
    return x[1] + 100 * named["b"][0] + named["a"] + record.low


@program
def containers_change_in_place(t):
    sums, space, table = [0, 0], SimpleNamespace(n=0, size=2), {"hits": 0}
    alias = sums
    for i in range(t):
        for k in range_constexpr(space.size):
            sums[k] += i + k
        if i % 2:
            space.n += 1
            table.update(hits=table["hits"] + 2)
    return alias[0] + 3 * alias[1] + 5 * space.n + 7 * table["hits"]


@program
def nonlocal_written_by_a_closure(t):
    total = 0

    def add(x):
        nonlocal total
        if x > 3:
            total += x

    for i in range(t):
        add(i)
    if t % 2:
        add(100)
    return total


class Counter:
    def __init__(self, start):
        self.count = start

    def bump(self):
        self.count += 2


@program
def object_changed_by_its_method(t):
    counter, plain = Counter(t), Counter(0)
    for _ in range(t):
        counter.bump()
    if t > 5:
        plain.bump()
    return counter.count + 100 * plain.count


@program
def scratch_names_may_change_type(t):
    scratch, total = "text", 0
    for i in range(t):
        scratch = (i, i)
        total += scratch[1]
    if t > 3:
        scratch = t
        total += scratch
    return total


@program
def swap(t):
    a, b, constant = 0, 1, 7
    for _ in range(t):
        a, b, constant = b, a + b, constant
    return a + len([0] * constant)


@pytest.mark.emulated
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_each_thread_gets_what_python_computes(function, target):
    assert on_device(function) == [function(t) for t in range(THREADS)]


@pytest.mark.parametrize("target", ISAS)
def test_all_the_programs_compile(target):
    helpers = [flyc.jit(function) for function in PROGRAMS]

    def body(out):
        for k, helper in enumerate(helpers):
            out[fx.thread_idx.x + 64 * k] = helper(fx.thread_idx.x)

    assert compiled(body, target, "int32").image


def from_text(text, name="generated"):
    file = f"<{name}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    scope = {"fx": fx}
    exec(compile(text, file, "exec"), scope)
    return scope["f"]


def random_block(rng, depth, in_loop):
    def value():
        return f"({rng.choice('abt')} * {rng.randint(1, 5)} + {rng.choice(['a', 'b', 'm[0]', 'm[1]', '3'])}) % 11"

    def condition():
        simple = f"{value()} < {rng.randint(2, 8)}"
        return rng.choice([simple, simple, f"{simple} and {value()} > 2", f"not {simple} or t == 3", "1 > 2", "2 > 1"])

    def nested(header, looping):
        return [header, *(f"    {line}" for line in random_block(rng, depth + 1, looping))]

    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["set", "set", "if", "if", "for", "unrolled", "while", "jump"][: 8 if depth < 3 else 2])
        if kind == "if":
            lines += nested(f"if {condition()}:", in_loop)
        elif kind == "for":
            lines += nested(f"for b in range({value()}, 5, {rng.choice([1, 2, -2])}):", True)
        elif kind == "unrolled":
            lines += nested(f"for a in {rng.choice(['(1, 4)', 'fx.range_constexpr(2)'])}:", True)
        elif kind == "while":
            header, *body = nested(f"while n{depth} < 3 and ({condition()}):", True)
            lines += [f"n{depth} = 0", header, f"    n{depth} += 1", *body]
        else:
            lines.append(f"{rng.choice(['a', 'b', 'm[0]', 'm[1]'])} = {value()}")
        if kind not in ("set", "jump") and rng.random() < 0.3:
            lines += nested("else:", in_loop)
        if kind == "jump" or rng.random() < 0.15:
            jump = rng.choice([f"return {value()}", *["break", "continue"] * 2 * in_loop])
            lines += [f"if {condition()}:", f"    {jump}"] if rng.random() < 0.85 else [jump]
    return lines


def random_program(seed):
    body = ["a, b, m = 1, t, [2, t]", *random_block(random.Random(seed), 0, False)]
    return "def f(t):\n" + "".join(f"    {line}\n" for line in [*body, "return a + 11 * b + 121 * m[0] + 1331 * m[1]"])


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_that_live_only_in_linecache(seed):
    text = random_program(seed)
    function = from_text(text, f"random {seed}")
    assert on_device(function) == [function(t) for t in range(THREADS)], text


def test_a_negative_step_from_a_run_time_argument(target):
    @flyc.kernel
    def count_down(out, n):
        total = 0
        for i in range(n, 0, -1):
            total += i
        out[0] = total

    @flyc.jit
    def launch(out, n):
        count_down(out, n).launch()

    out = np.full(1, -1, np.int32)
    launch(out, 4)
    assert out[0] == 10


def test_wide_and_unsigned_bounds(target):
    def wide(t):
        total = fx.Int64(0)
        for i in range(fx.Int64(t) << 33, 1 << 36, 1 << 34):
            total += i
        return total

    def unsigned(t):
        total = fx.Int64(0)
        for i in range(fx.Uint32(2**31 - 3), fx.Uint32(2**31 - 3) + t.to(fx.Uint32)):
            total += i
        for i in range(t.to(fx.Uint32), -1, -1):
            total += i
        return total

    assert on_device(wide) == [sum(range(t << 33, 1 << 36, 1 << 34)) for t in range(THREADS)]
    assert on_device(unsigned) == [sum(range(2**31 - 3, 2**31 - 3 + t)) + sum(range(t + 1)) for t in range(THREADS)]


def test_return_ends_the_thread(target):
    def body(out):
        t = fx.thread_idx.x
        if t % 3 == 0:
            return
        out[t] = t

    out = np.full(8, -1, np.int32)
    run(body, out, block=8)
    assert out.tolist() == [-1, 1, 2, -1, 4, 5, -1, 7]


def test_the_right_side_of_and_is_not_evaluated(target):
    def body(x, out):
        t = fx.thread_idx.x
        out[t] = (t < 3 and x[t * 1000 // 999] > 0) + 2 * (t and 6)

    out = np.full(64, -1, np.int32)
    run(body, np.array([1, -1, 1], np.int32), out, block=64)
    assert out.tolist() == [1, 2, 3] + [2] * 61


def test_explicit_carrying(target):
    def two(t):
        for i, state in range(0, t, 1, init=[fx.Int32(0), 1.0]):
            out = yield [state[0] + fx.Int32(i), state[1] * 2]
        return out[0] + out[1]

    def one(t):
        for i, state in fx.range(t, init=[5]):
            out = yield [state[0] + i]
        return out

    assert on_device(two) == [sum(range(t)) + 2**t for t in range(THREADS)]
    assert on_device(one) == [sum(range(t)) + 5 for t in range(THREADS)]


@dataclass(frozen=True)
class Scaled:
    value: object
    factor: int


def test_vectors_pointers_and_dataclasses_are_carried(target):
    def body(x, out):
        t = fx.thread_idx.x
        pointer, lanes, scaled = fx.get_iter(x), fx.Float32x2(0.0), Scaled(fx.Float32(1), 2)
        for _ in range(t):
            lanes += pointer.load()
            pointer += 2
            scaled = Scaled(scaled.value * scaled.factor, scaled.factor)
        if t == 1:
            pointer = fx.get_iter(x) + 1
        out[t] = lanes[1] + pointer[0] + scaled.value

    x, out = np.arange(10, 20, dtype=np.float32), np.full(4, np.nan, np.float32)
    run(body, x, out, block=4)
    assert out.tolist() == [10 + 1, 10 + 11 + 2, 22 + 14 + 4, 36 + 16 + 8]


def test_functional_forms(target):
    def function(t):
        total, (power,) = fx.loop(t, 0, -2, lambda i, c: [c[0] + i, (c[1][0] * 2,)], (0, (1,)), unroll=2)
        a, b = fx.branch(t % 2 == 0, lambda: (t, 1), lambda: (0, t * t))
        return total + power + a + 1000 * b + fx.branch(False, lambda: 1 / 0, lambda: 5)

    expected = [
        sum(range(t, 0, -2)) + 2 ** ((t + 1) // 2) + (1000 * t * t if t % 2 else t + 1000) + 5 for t in range(24)
    ]
    assert on_device(function) == expected


@pytest.mark.emulated
def test_the_functional_while(target):
    def function(t):
        rest, (digits,) = fx.loop_while(lambda c: c[0] > 2, lambda c: (c[0] // 2, [c[1][0] + 1]), (t, [0]))
        return 100 * rest + digits + fx.loop_while(lambda _: False, lambda c: c + 1, 1000)

    halvings = [next(k for k in range(9) if t >> k <= 2) for t in range(THREADS)]
    assert on_device(function) == [100 * (t >> k) + k + 1000 for t, k in enumerate(halvings)]


def test_unroll_requests_reach_the_code_generator():
    def stores(**options):
        def body(out):
            for i in range(32, **options):
                out[i * 64 + fx.thread_idx.x] = fx.thread_idx.x

        return compiled(body, "sm_90", "int32").assembly.count("st.global")

    def stores_with(unroll=None, unroll_full=False):
        def body(out):
            for i in range(32, unroll=unroll, unroll_full=unroll_full):
                out[i * 64 + fx.thread_idx.x] = fx.thread_idx.x

        return compiled(body, "sm_90", "int32").assembly.count("st.global")

    assert (stores(unroll=1), stores_with(unroll=4), stores_with(unroll_full=True)) == (1, 4, 32)


def test_constant_bounds_still_make_a_loop():
    def body(out):
        for i in range(1000):
            out[i] = i

    assert traced(body, "gfx942", "int32").text.count("llvm.store") == 1


def test_a_run_time_assert_faults_on_the_simulator(monkeypatch):
    def function(t):
        assert t < 20
        return t

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(KernelFault, match="assert t < 20"):
        on_device(function)


MISTAKES = {
    "x = 1\nif t > 1:\n    x = (1, 2)\nreturn x": (3, "`x` is .* on one side"),
    "x = 0\nfor i in range(t):\n    x += 0.5\nreturn x": (3, "`x` enters a run-time loop as Int32"),
    "x = None\nfor i in range(t):\n    x = i\nreturn x": (3, "`x` enters a run-time loop as None"),
    "if t > 1:\n    x = 1\nreturn x": (4, "`x` has no value here"),
    "for i in range(t):\n    x = 1\nreturn x": (4, "`x` has no value here"),
    "x = []\nfor i in range(t):\n    x.append(i)": (3, "`x` goes from 0 items to 1"),
    "x = {}\nif t:\n    x['a'] = 1": (3, "`x` goes from the keys"),
    "for i in range(2):\n    t += [1, 2][i]": (3, "range_constexpr"),
    "if fx.const_expr(t > 1):\n    pass": (2, "has no value while tracing"),
    "if t > 1:\n    return 1": (2, "the returned value"),
    "return 1 if t else (1, 2)": (2, "the result is"),
    "if fx.Int32x2(t) > 0:\n    pass": (2, "not one condition"),
    "for i in range(0, t, 0):\n    pass": (2, "must not be zero"),
    "for i in range(t * 0.5):\n    pass": (2, "are integers"),
    "for i in range(t, unrol=2):\n    pass": (2, "unrol: the keywords"),
    "for i, s in range(t, init=[0]):\n    pass": (2, "must end in"),
    "x = [0]\ndef g():\n    x[0] += 1\nfor i in range(t):\n    g()": (5, r"`x\[0\]` changes from 0 to 1"),
    "kept = {}.setdefault\nif t:\n    kept(0, t + 1)\nreturn kept(0) * 2": (5, "has ended"),
}


@pytest.mark.parametrize("source", MISTAKES)
def test_a_mistake_is_reported_at_its_line(source):
    line, message = MISTAKES[source]
    function = from_text("def f(t):\n" + "".join(f"    {part}\n" for part in source.splitlines()), "mistake")
    with pytest.raises((TraceError, ArgumentError), match=message) as caught:
        on_device(function)
    assert caught.value.location == ("<mistake>", line)
    assert on_device(elif_chain)[4] == 8  # the failure left nothing behind


def test_a_numpy_array_cannot_count_iterations():
    def body(out):
        counts = np.zeros(1)
        for _ in range(4):
            counts[0] += 1

    with pytest.raises(TraceError, match=r"test_control_flow.py:\d+: a run-time loop cannot change a NumPy array"):
        traced(body, "gfx942", "int32")


def test_tracebacks_keep_the_users_lines():
    function = from_text("def f(t):\n    for i in range(t):\n        if i > 2:\n            t = [][0]\n", "raising")
    with pytest.raises(IndexError) as caught:
        on_device(function)
    last = traceback.extract_tb(caught.value.__traceback__)[-1]
    assert (last.filename, last.lineno, last.name, last.line) == ("<raising>", 4, "f", "t = [][0]")


def test_a_function_without_source_says_so():
    scope = {}
    exec("def f(t):\n    if t > 1:\n        t += 1\n    return t", scope)
    with pytest.raises(TraceError) as caught:
        on_device(scope["f"])
    assert "source of f was not found" in caught.value.__notes__[0]


class Group:
    def __init__(self):
        self.set_up()

    def set_up(self):
        self.width, self.total = fx.Int32(8), fx.Int32(1)

    def swapped(self, x):
        return fx.shuffle_xor(x, self.width // 2, self.width)


def add_to(group, x):
    group.total = group.total + x


def counted(group, x):
    for _ in range(3):
        x = group.swapped(x) + 1
        add_to(group, x)


def stopped(group, x):
    for turn in range(9):
        x = group.swapped(x) + 1
        add_to(group, x)
        if turn == 2:
            break


def repeated(group, x):
    turn = 0
    while turn < 3:
        x, turn = group.swapped(x) + 1, turn + 1
        add_to(group, x)


@pytest.mark.parametrize("loop", [counted, stopped, repeated])
def test_a_static_attribute_stays_static_unless_the_loop_changes_it(target, loop):
    def body(out):
        group = Group()
        flyc.jit(loop)(group, fx.thread_idx.x)
        out[fx.thread_idx.x] = group.total * int(group.width)

    run(body, out := np.full(64, -7, np.int32), block=64)
    first = (np.arange(64) ^ 4) + 1
    np.testing.assert_array_equal(out, 8 * (1 + first + (np.arange(64) + 2) + (first + 2)))
