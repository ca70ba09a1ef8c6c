"""The Python text of one kernel: its helper functions, its body and the launcher around it."""

from __future__ import annotations

import builtins
import contextlib
import keyword
import re
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from flydsl import isa
from flydsl.dtypes import DType
from flydsl.errors import Location
from flydsl.graph.ir.core import Combiner
from flydsl.lower.spelling import number, scalar_function, tuple_of, type_name
from flydsl.schedule.ir.buffers import Buffer
from flydsl.schedule.ir.index import Division, Index, Ramp, Variable
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.scalar import Apply, OnePass, Prefix, Reduction
from flydsl.schedule.report.traffic import bytes_moved
from flydsl.sizes import Extent, Size, is_dynamic, lower_bound, magnitude, upper_bound
from flydsl.targets import Target

# What the plans' own text uses.
_RESERVED = """fx flyc blocks Index launch stream shared team sweep tile at row col live v part block batch shift
    left right layout group states one_group leave carry ahead running one_part before thread first_block
    fetch fetched line along value state split first last block_number"""
BLOCK = "block_number"  # the name of a block's number in the whole grid
_BRIEF_BYTES, _SMALL_BYTES = 32 << 20, 16 << 10
_NARROW_LIMIT = 1 << 31
_SYMBOL = re.compile(r"\bs\d+\b")  # of a dynamic size


class Grid(NamedTuple):
    blocks: Extent
    threads: Extent


class Module:
    """Buffers are called in0, out0 and so on, so that equal kernels have equal text."""

    def __init__(self, kernel: Kernel, target: Target, symbols: Mapping[str, Size] | None = None) -> None:
        self.kernel, self.target, self._symbols = kernel, target, symbols or {}
        self.sizes: tuple[Size, ...] = ()  # the symbols that the launcher takes, once it has been printed
        self.pointers = {buffer: f"in{k}" for k, buffer in enumerate(kernel.reads)}
        self.pointers |= {buffer: f"out{k}" for k, buffer in enumerate(kernel.writes)}
        self.name = _kernel_name(kernel)
        self._taken = {*_RESERVED.split(), *keyword.kwlist, *dir(builtins), *self.pointers.values(), self.name}
        self._counts: Counter[str] = Counter()
        self._helpers: dict[str, str] = {}
        self.constants: dict[str, str] = {}  # module-level names, which kernel and launcher can share
        self._lines: list[str] = []
        self._depth = 1
        self.backwards = False  # whether the first block takes the last tile
        self._largest = 0
        self._quotients: dict[str, tuple[str, str]] = {}  # the name and the formula of each
        self.captured: dict[str, object] = {}  # the user's functions, by the names that the text calls them
        self.origins: dict[str, Location] = {}
        self._checks: dict[str, str] = {}  # the name of each `blocks.Check`, by its message
        self.overlaps = isa.has("wait_for_dependencies", target)  # whether it may start before the last kernel ends
        self.settled: Container[Buffer] = ()  # what no kernel of the program writes, and so may be read before the wait
        self.early: tuple[Buffer, ...] = ()  # what the kernel does read then; it has to print the wait itself
        self._grids: list[Grid] | None = None
        self.waits_itself = self._has_allocator = False
        for buffer, name in self.pointers.items():
            self.line(f"{name} = fx.get_iter({name})" + (f" - {buffer.origin}" if buffer.origin else ""))

    def fresh(self, hint: str) -> str:
        """A new identifier like `hint`, which can be any text."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:40]
        name = stem = stem if stem[:1].isalpha() else f"value{stem}"
        while name in self._taken or name in self._symbols:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def line(self, text: str = "") -> None:
        if text or (self._lines and self._lines[-1] and not self._lines[-1].endswith(":")):
            self._lines.append("    " * self._depth + text if text else "")

    def assign(self, hint: str, text: str) -> str:
        """Prints an assignment to a new identifier, and returns that."""
        name = self.fresh(hint)
        self.line(f"{name} = {text}")
        return name

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line()
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1
        self.line()

    @contextlib.contextmanager
    def plain_function(self, hint: str) -> Iterator[None]:
        """Prints the lines into a function outside the kernel, which calls it. Long code then skips the rewriting."""
        lines, depth = self._lines, self._depth
        self._lines, self._depth = [], 0
        yield
        body = "\n".join(self._lines).strip("\n")
        quotients = (name for name, _ in self._quotients.values())
        parameters = ", ".join([BLOCK, *self.pointers.values(), *self._used(body), *quotients, *self._checks.values()])
        self._lines, self._depth = lines, depth
        self.line(f"{self.helper(hint, parameters, body.splitlines())}({parameters})")

    @contextlib.contextmanager
    def printing(self, kernel: Kernel) -> Iterator[None]:
        """Makes `kernel` the one that printers see, as a part of this module's own."""
        whole, self.kernel = self.kernel, kernel
        yield
        self.kernel = whole

    @contextlib.contextmanager
    def phase(self, kernel: Kernel) -> Iterator[list[Grid]]:
        """Has a printer's lines, and its wait, go into the open function. Its `text` only adds to the list."""
        start, self._grids = len(self._lines), []
        self.overlaps, self.waits_itself, self._has_allocator = True, False, False
        with self.printing(kernel):
            yield self._grids
        if not self.waits_itself:
            self._lines.insert(start, "    " * self._depth + "fx.wait_for_dependencies()")
        self._grids, self.early = None, ()

    def need_allocator(self) -> None:
        """Defines `shared`, unless an enclosing part of the kernel has."""
        if not self._has_allocator:
            self.line("shared = fx.SharedAllocator()")
        self._has_allocator = True

    def prefetch_small_inputs(self) -> None:
        """After a large stream, these are in memory only, and each would stall the kernel once."""
        given = (b for b in self.kernel.reads if b.role != "temporary" and not is_dynamic(*b.shape, *b.strides))
        small = (b for b in given if 0 < b.nbytes <= _SMALL_BYTES and b.nbytes == b.size * b.dtype.itemsize)
        dense = (b for b in small if sum((n - 1) * abs(s) for n, s in zip(b.shape, b.strides, strict=True)) < b.size)
        if arrays := ", ".join(f"({self.pointers[buffer]}, {buffer.size})" for buffer in dense):
            self.line(f"blocks.prefetch_arrays([{arrays}])")

    def reach(self, value: Extent) -> None:
        """Notes that an index can grow to `value`, which decides whether indices have 32 or 64 bits."""
        self._largest = max(self._largest, value.peak if isinstance(value, Size) else abs(value))

    def extent(self, *extents: Extent) -> str:
        """The text of a length for `blocks`, or of a tuple of several."""
        texts = []
        for extent in extents:
            if isinstance(extent, Size):
                self.reach(extent)
                multiple = f", multiple={extent.multiple}" * (extent.multiple > 1)
                extent = f"blocks.Extent({extent}, {max(lower_bound(extent), 0)}, {upper_bound(extent)}{multiple})"
            texts.append(str(extent))
        return texts[0] if len(texts) == 1 else tuple_of(texts)

    def index(self, index: Index) -> str:
        """Indices are unsigned and wrap, so only the result and what is divided have to be in range."""
        self.reach(max(map(magnitude, index.bounds)))
        parts = []
        for atom, scale in sorted(index.terms, key=lambda term: term[1] < 0):
            text = atom.name if isinstance(atom, Variable) else self._function(atom)
            self.reach(scale)
            parts.append(
                ("+ " if scale > 0 else "- ") + (text if abs(scale) == 1 else f"{text} * {self._size(abs(scale))}")
            )
        self.reach(constant := index.constant)
        if not parts or parts[0].startswith("-"):
            return " ".join([f"Index({self._size(constant)})", *parts])
        parts += (
            [f"+ {self._size(constant)}" if upper_bound(constant) > 0 else f"- {self._size(-constant)}"]
            if constant
            else []
        )
        return " ".join(parts).removeprefix("+ ")

    def _size(self, extent: Extent) -> str:
        """A kernel computes each quotient of dynamic sizes once, at its start."""

        def spell(variable: Any) -> str:
            if variable.parts and variable.text not in self._quotients:
                formula = " // ".join(map(self._size, variable.parts))
                self._quotients[variable.text] = self.fresh("quotient"), formula
            return self._quotients[variable.text][0] if variable.parts else str(variable.text)

        return extent.domain.text(extent.expr, spell) if isinstance(extent, Size) else str(extent)

    def index_value(self, index: Index, dtype: DType) -> str:
        """Indices are unsigned, so one that can be negative gets its sign only after it is converted."""
        low = min(index.least, 0)
        text = f"(({self.index(index - low)}).to(fx.Int64) - {-low})" if low else f"({self.index(index)})"
        return f"{text}.to({type_name(dtype)})"

    def _function(self, atom: Division | Ramp) -> str:
        if isinstance(atom, Division):
            return self._division(atom)
        low = atom.operand.least
        pair = f"{self.index(atom.operand - low)}, Index({-low})"
        return f"(fx.max({pair}) - {f'fx.min({pair})' if atom.mirrored else -low})"

    def _division(self, division: Division) -> str:
        self.reach(division.divisor)
        operand = self.index(division.operand)
        operand = f"({operand})" if " + " in operand or " - " in operand else operand
        return f"{operand} {'%' if division.remainder else '//'} {self._size(division.divisor)}"

    def not_negative(self, index: Index) -> str:
        """The condition, with what is subtracted moved across so that neither side wraps."""
        constant = 0 if upper_bound(index.constant) <= 0 else index.constant - min(lower_bound(index.constant), 0)
        left = Index(tuple(term for term in index.terms if term[1] > 0), constant)
        return f"{self.index(left)} >= {self.index(left - index)}"

    def capture(self, value: object, hint: str) -> str:
        """The name under which the text finds one of the user's objects."""
        name = next((name for name, known in self.captured.items() if known is value), None) or self.fresh(hint)
        self.captured[name] = value
        return name

    def check(self, message: str, origin: Location | None) -> str:
        """The name of a `blocks.Check`, which the kernel asserts when it ends."""
        message = f"{origin}: {message}" if origin else message
        if message not in self._checks:
            name = self._checks[message] = self.fresh("in_range")
            if origin:
                self.origins[f"{name}.report("] = origin
        return self._checks[message]

    def helper(self, hint: str, parameters: str, lines: Sequence[str]) -> str:
        """The name of a module-level function with this body."""
        code = f"({parameters}):\n" + "".join(f"    {line}".rstrip() + "\n" for line in lines)
        if code not in self._helpers:
            self._helpers[code] = self.fresh(hint)
        return self._helpers[code]

    def reducer(self, reductions: Sequence[Reduction | Prefix]) -> str:
        """A `blocks.Reducer` for the reductions or scans together."""
        parts = [self._reducer(r.combiner) for r in reductions]
        return parts[0] if len(parts) == 1 else f"blocks.Joint({', '.join(parts)})"

    def _reducer(self, combiner: Combiner | OnePass) -> str:
        if isinstance(combiner, OnePass):
            return f"blocks.{combiner.reducer}({combiner.arguments})"
        body = combiner.body
        inputs = [f"{side}[{k}]" for side in ("left", "right") for k in range(len(combiner.identity))]
        name = self.helper(f"combine_{combiner.builtin or ''}", "left, right", scalar_function(body, inputs))
        identity = tuple_of([number(i, o.value.dtype) for i, o in zip(combiner.identity, body.outputs, strict=True)])
        return f"blocks.Reducer({name}, {identity}{'' if combiner.commutative else ', commutative=False'})"

    def text(
        self,
        blocks: Extent,
        threads: Extent,
        *,
        cluster: int = 1,
        blocks_per_unit: int | None = None,
        host: Mapping[str, str] | None = None,
    ) -> str:
        """The whole module. `host` has further kernel parameters, each with the launcher's text for it."""
        if self._grids is not None:
            assert cluster == 1 and not host  # a persistent program is planned without clusters and TMA
            self._grids.append(Grid(blocks, threads))
            return ""
        host = host or {}
        body = "".join(f"    {name} = blocks.Check()\n" for name in self._checks.values())
        body += "\n".join(self._lines).rstrip() + "\n"
        body += "".join(f"    {name}.report({message!r})\n" for message, name in self._checks.items())
        body = "".join(f"    {name} = {formula}\n" for name, formula in self._quotients.values()) + body
        if self.overlaps:
            body = "    fx.wait_for_dependencies()\n" * (not self.waits_itself) + body
            body = "    fx.launch_dependents()\n" * self._is_brief() + body
        used = self._used(body)
        body = "".join(f"    {name} = Index({name})\n" for name in used) + body
        typed = [*(f"{name}: fx.Int64" for name in used), *(f"{name}: fx.Tensor" for name in self.pointers.values())]
        parameters = ", ".join([*typed, *host])
        options = f", cluster=({cluster}, 1, 1)" if cluster > 1 else ""
        if blocks_per_unit:
            options += f', value_attrs={{"min_blocks_per_unit": {blocks_per_unit}}}'
        arguments = ", ".join([*used, *self.pointers.values(), *host])
        launches = [(arguments, blocks)]
        # A grid that is too large becomes several launches. Not so where blocks find their own numbers.
        limit = largest_grid(self.target, upper_bound(threads)) // cluster * cluster
        number, is_numbered = "Index(fx.block_idx.x)", BLOCK in body
        if is_numbered and blocks > limit:
            parameters += ", first_block: fx.Int64"
            number += " + Index(first_block)"
            launches = [(f"{arguments}, {first}", min(limit, blocks - first)) for first in range(0, blocks, limit)]
        body = f"    {BLOCK} = {number}\n" * is_numbered + body
        known = "" if isinstance(threads, Size) else f"(known_block_size=[{threads}, 1, 1])"
        header = f"@flyc.kernel{known}\ndef {self.name}({parameters}):\n"
        lines = [f"{name} = {text}" for name, text in host.items()]
        for given, grid in launches:
            lines.append(f"{self.name}({given}).launch(grid={grid}, block={threads}{options}, stream=stream)")
        return self.launcher_text(lines, header + body)

    def _is_brief(self) -> bool:
        """Whether the next kernel should start at once. Beside a long kernel, its blocks would only take up room."""
        return self.waits_itself or bytes_moved(self.kernel) <= _BRIEF_BYTES

    def _used(self, text: str) -> list[str]:
        named = set(_SYMBOL.findall(text))
        return [name for name in self._symbols if name in named]

    def launcher_text(self, lines: Sequence[str], *kernels: str) -> str:
        self.sizes = tuple(self._symbols[name] for name in self._used("\n".join(lines)))
        for size in self.sizes:
            self.reach(size)
        parameters = "".join(f"{size}: fx.Int64, " for size in self.sizes)
        parameters += "".join(f"{name}: fx.Tensor, " for name in self.pointers.values())
        sections = [
            "import flydsl.compiler as flyc\nimport flydsl.expr as fx\nfrom flydsl import blocks\n\n"
            f"Index = fx.Uint{32 if self._largest < _NARROW_LIMIT else 64}\n"
            + "".join(f"{name} = {text}\n" for name, text in self.constants.items()),
            *(f"def {name}{code}" for code, name in self._helpers.items()),
            *kernels,
            f"@flyc.jit\ndef launch({parameters}stream: fx.Stream = fx.Stream(None)):\n"
            + "".join(f"    {line}\n" for line in lines),
        ]
        return "\n\n".join(sections)


def largest_grid(target: Target, threads: int) -> int:
    """The most blocks of one launch. AMD counts a grid's threads in 32 bits."""
    return min(2**31 - 1, (2**32 - 1) // (threads if target.vendor == "amd" else 1))


def _kernel_name(kernel: Kernel) -> str:
    """The plan and the first few operations, which is what a profiler shows."""
    plan = re.sub(r"(?<!^)(?=[A-Z])", "_", type(kernel.plan).__name__).lower()
    functions = (e.function for e in kernel.exprs if isinstance(e, Apply) and e.function not in ("cast", "where"))
    return "_".join([plan, *list(dict.fromkeys(functions))[:3]])
