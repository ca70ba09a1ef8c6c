"""Records a program's fills and launches on a tape, so that a call makes them all without Python."""

from __future__ import annotations

import base64
import functools
import platform
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flydsl.backend.devices import player
from flydsl.backend.devices.device import Geometry, Gpu, LoadedKernel, check_geometry, encoded
from flydsl.backend.devices.tape import FIRST_ADDRESS, STREAM, Tape, Unrecordable, Value, Word
from flydsl.isa.nvidia_tensor_map import TensorMap
from flydsl.runtime import cache
from flydsl.runtime.launch.host import HostProgram

if TYPE_CHECKING:
    from flydsl.runtime.program.execution import BufferPlan, Fill

_TAG_BITS = 48  # a host program is run on made-up addresses, which have the number of their base above these bits
_MOST_BASES = 1 << 14

Recorded = Callable[..., object]  # takes the stream, the addresses of the inputs and outputs, and that of the workspace


@functools.cache
def _player() -> player.Player:
    key = cache.digest(player.SOURCE, platform.machine())
    code = cache.load("binaries", key, lambda entry: base64.b64decode(entry["image"], validate=True))
    if not code:
        code = player.generate()
        cache.store("binaries", key, {"image": base64.b64encode(code).decode()})
    return player.Player(code)


def record(
    plan: BufferPlan, gpu: Gpu, fills: Sequence[Sequence[Fill]], dependent: Sequence[bool], examples: Sequence[int]
) -> Recorded:
    """`examples` are addresses such as the result takes. Raises `Unrecordable`."""
    if len(examples) > _MOST_BASES:
        raise Unrecordable
    given = [Word(FIRST_ADDRESS + slot) for slot in range(len(examples))]
    places: list[Value] = [*given[:-1], *plan.literal_addresses(gpu)]
    places += [Word(given[slot].base, offset) for slot, offset in plan.places]
    tape = Tape()
    with gpu.recording(tape):
        for step, launcher, before, overlaps in zip(plan.steps, plan.launchers, fills, dependent, strict=True):
            for slot, pattern, count in before:
                gpu.record_fill(tape, places[slot], pattern, count)
            own = [places[plan.slots[buffer]] for buffer in (*step.reads, *step.writes)]
            moving = _moving_operands(launcher.host, len(step.sizes), len(own))
            pairs = zip(launcher.kernels, moving, strict=False)
            recorder = functools.partial(_record_launch, tape, own, examples)
            launches = [functools.partial(recorder, kernel.on(gpu), flags) for kernel, flags in pairs]
            tags = [_tag(number) for number in range(len(own))]
            launcher.bound(launches, overlaps)(0, *step.sizes, *tags, 0)
    return gpu.playing(tape, _player())


def _tag(number: int) -> int:
    return (2 * number + 1) << _TAG_BITS - 1


def _untagged(tagged: int, places: Sequence[Value]) -> Value:
    place, offset = places[tagged >> _TAG_BITS], tagged - _tag(tagged >> _TAG_BITS)
    return Word(place.base, place.offset + offset) if isinstance(place, Word) else place + offset


def _record_launch(
    tape: Tape,
    places: Sequence[Value],
    examples: Sequence[int],
    kernel: LoadedKernel,
    moving: Sequence[bool],
    geometry: Geometry,
    stream: int,
    arguments: Sequence[Any],
    dependent: bool = False,
) -> None:
    if stream:
        raise Unrecordable
    if not check_geometry(kernel.kernel, geometry):
        return
    kernel.gpu.require_room(kernel.kernel, geometry[6])
    slots = []
    for parameter, value, moves in zip(kernel.kernel.parameters, arguments, moving, strict=True):
        if isinstance(value, TensorMap):
            place = _untagged(value.address, places) if moves else value.address
            example = examples[place.base - FIRST_ADDRESS] + place.offset if isinstance(place, Word) else place
            slots.append(kernel.record_descriptor(tape, value._replace(address=example), place))
        else:
            slots.append(tape.words([_untagged(value, places)]) if moves else tape.data(encoded(parameter, value)))
    kernel.record(tape, geometry, Word(STREAM), tape.words(slots or [0]), dependent)


def _moving_operands(host: HostProgram, sizes: int, addresses: int) -> list[list[bool]]:
    """For each kernel, which arguments are an address plus a constant. Raises if addresses are used in other ways."""
    moving = set(host["arguments"][sizes : sizes + addresses])
    found: dict[int, list[bool]] = {}

    def walk(block: HostProgram) -> None:
        for statement in block["statements"]:
            op, flags = statement["op"], [operand in moving for operand in statement["operands"]]
            if op == "launch" and not any(flags[:8]):
                found[statement["kernel"]] = flags[8:]
            elif (op == "addi" and sum(flags) == 1) or (op in ("subi", "tensor_map") and flags[0] and sum(flags) == 1):
                moving.update(statement["results"])
            elif any(flags) or op == "print":
                raise Unrecordable
            for inner in statement["blocks"]:
                walk(inner)

    walk(host)
    return [found.get(number, []) for number in range(max(found, default=-1) + 1)]
