"""The table itself: each entry has an emitter, its targets and a simulated meaning.

    intrinsic("rcp", AMD, "llvm.amdgcn.rcp", ("f32",), Lanewise(lambda x: 1 / x))
    ptx("rcp", NVIDIA, "rcp.approx.ftz.f32 $0, $1;", ("f32",), Lanewise(lambda x: 1 / x))

    @composite("divide", ALL)
    def _divide(target, a, b): ...   # emits other entries and plain MLIR, so it needs no meaning

There is no inline assembly for AMD, because llvmlite has no assembler for it.

One name may have an entry for each group of targets. The simulator finds an entry by its spelling: the intrinsic's
name or the assembly's text, as the code generator sees it. Every module of this package is loaded on first use.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from flydsl.errors import TargetError
from flydsl.isa import build
from flydsl.isa.meaning import Lanewise, Meaning
from flydsl.targets import TARGETS, Target

if TYPE_CHECKING:
    from mlir import ir

# These name instruction sets, so a target is looked up in them by its `isa`.
ALL = frozenset(target.isa for target in TARGETS.values())
AMD = frozenset(name for name in ALL if TARGETS[name].vendor == "amd")
NVIDIA = ALL - AMD
CDNA = frozenset(name for name in ALL if TARGETS[name].matrix == "mfma")
RDNA = AMD - CDNA
GFX950 = frozenset({"gfx950"})
GFX12 = frozenset({"gfx1201", "gfx1250"})
GFX1250 = frozenset({"gfx1250"})
HOPPER = frozenset({"sm_90"})
NVIDIA_FP8 = frozenset({"sm_89", "sm_90"})

Emitter = Callable[..., "list[ir.Value]"]
Form = Literal["intrinsic", "assembly", "call", "annotation"]
# A result's type: MLIR text, or the number of the operand whose type it shares.
Result = str | int

_FIELD = re.compile(r"<([a-z_]+)>")


@dataclass(frozen=True)
class Instruction:
    """`emitter(target, *operands, **immediates)` gives the results. Only a composite has no spelling or meaning."""

    name: str
    targets: frozenset[str]
    emitter: Emitter
    form: Form | None = None
    spelling: str = ""
    meaning: Meaning | None = None


_by_name: dict[tuple[str, str], Instruction] = {}
_by_spelling: dict[tuple[Form, str, str], Instruction] = {}
_templates: list[Instruction] = []


def define(entry: Instruction) -> None:
    for target in entry.targets:
        if _by_name.setdefault((entry.name, target), entry) is not entry:
            raise ValueError(f"the instruction {entry.name} is defined twice for {target}")
        if entry.form and _by_spelling.setdefault((entry.form, entry.spelling, target), entry) is not entry:
            raise ValueError(f"two instructions are spelt {entry.spelling!r} on {target}")
    if _FIELD.search(entry.spelling):
        _templates.append(entry)


def intrinsic(name: str, targets: Iterable[str], spelling: str, results: Sequence[Result], meaning: Meaning) -> None:
    """An LLVM intrinsic. Prefer one to assembly: LLVM knows which are pure, and folds and merges them.

    Its constant arguments are ordinary operands. When emitting, `results=` replaces the result types of an overloaded
    intrinsic and `limit=` promises a result below that number. Other immediates reach only the meaning.
    """

    def emitter(
        target: Target, *operands: ir.Value, results: Sequence[Any] = results, limit: int | None = None, **notes: Any
    ) -> list[ir.Value]:
        return build.call_intrinsic(spelling, build.types(results, operands), operands, limit, notes)

    define(Instruction(name, frozenset(targets), emitter, "intrinsic", spelling, meaning))


def ptx(
    name: str,
    targets: Iterable[str],
    text: str,
    results: Sequence[Result],
    meaning: Meaning,
    *,
    tied: int = 0,
    pure: bool | None = None,
) -> None:
    """Inline PTX, in which `$n` numbers the results and then the operands, and `<name>` stands for an immediate.

    Constraints follow from the types. The first `tied` operands share the registers of the first results. Unless it
    is `pure` (by default, when `Lanewise`), LLVM keeps it in order with every memory access.
    """
    is_pure = isinstance(meaning, Lanewise) if pure is None else pure

    def emitter(target: Target, *operands: ir.Value, **immediates: int | str) -> list[ir.Value]:
        types = build.types(results, operands)
        constraints = [f"={build.ptx_register(type)}" for type in types]
        constraints += [str(number) for number in range(tied)]
        constraints += [build.ptx_register(operand.type) for operand in operands[tied:]]
        filled = _FIELD.sub(lambda field: str(immediates[field[1]]), text)
        return build.assembly(filled, constraints, types, operands, pure=is_pure)

    define(Instruction(name, frozenset(targets), emitter, "assembly", text, meaning))


def annotation(name: str, targets: Iterable[str], meaning: Meaning) -> None:
    """Something that only the simulator does. It has no results, and a GPU gets no instruction for it."""

    def emitter(target: Target, *operands: ir.Value, **notes: Any) -> list[ir.Value]:
        carrier = "llvm.fake.use" if operands else "llvm.donothing"
        return build.call_intrinsic(carrier, [], operands, notes={**notes, build.ANNOTATION: name})

    define(Instruction(name, frozenset(targets), emitter, "annotation", name, meaning))


def composite(name: str, targets: Iterable[str]) -> Callable[[Emitter], Emitter]:
    """Decorates an emitter that is written with other entries and plain MLIR."""

    def decorate(emitter: Emitter) -> Emitter:
        define(Instruction(name, frozenset(targets), emitter))
        return emitter

    return decorate


@functools.cache
def _load() -> None:
    package = importlib.import_module("flydsl.isa")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"flydsl.isa.{module.name}")


def entries(target: Target) -> list[Instruction]:
    _load()
    return [entry for (_, name), entry in _by_name.items() if name == target.isa]


def has(name: str, target: Target) -> bool:
    _load()
    return (name, target.isa) in _by_name


def emit(name: str, target: Target, /, *operands: ir.Value, **immediates: Any) -> list[ir.Value]:
    """Emits one entry at the current insertion point."""
    if not has(name, target):
        others = [other.name for other in TARGETS.values() if has(name, other)]
        hint = f"it needs {' or '.join(others)}" if others else "no target has it"
        raise TargetError(f"{target} has no {name} instruction; {hint}")
    return _by_name[name, target.isa].emitter(target, *operands, **immediates)


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    parts, seen = [], set()
    for position, part in enumerate(_FIELD.split(template)):
        if position % 2 == 0:
            parts.append(re.escape(part))
        else:
            allowed = r"[\w$, {}-]" if part.endswith("_list") else r"[\w.:-]"
            parts.append(f"(?P={part})" if part in seen else f"(?P<{part}>{allowed}*)")
            seen.add(part)
    return re.compile("".join(parts))


@functools.cache
def recognize(form: Form, spelling: str, target: str) -> tuple[Instruction, dict[str, Any]] | None:
    """The entry that is spelt this way on the target, and the immediates that its text holds."""
    _load()
    if entry := _by_spelling.get((form, spelling, target)):
        return entry, {}
    for entry in _templates:
        if entry.form == form and target in entry.targets and (match := _pattern(entry.spelling).fullmatch(spelling)):
            fields = match.groupdict().items()
            return entry, {key: int(text) if re.fullmatch(r"-?\d+", text) else text for key, text in fields}
    return None
