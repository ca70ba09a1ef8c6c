"""`LoopNest`: prints a tile program, a line for each statement."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence

from flydsl.lower.module import BLOCK, Module
from flydsl.lower.spelling import application, number, tuple_of, type_name
from flydsl.schedule.ir.index import Index, Variable, split_constant, variable
from flydsl.schedule.ir.scalar import Apply, Constant, Expr, Holds, IndexValue, Part
from flydsl.schedule.ir.tiles import (
    LANE,
    POSITION,
    Barrier,
    Fetch,
    Loop,
    Memory,
    Shuffle,
    Statement,
    Threads,
    TileProgram,
    Write,
)
from flydsl.schedule.plans.nest.program import nest_program
from flydsl.sizes import Extent

FEWEST_REGISTERS = 128
_THREAD = "Index(fx.thread_idx.x)"


def expand(module: Module) -> str:
    program = nest_program(module.kernel, module.target)
    with module.plain_function("nest"):
        TilePrinter(module, program).kernel()
    # Without a limit, ptxas hoists a long box's loads from shared memory until it has used every register.
    limit = max(program.registers * 3 // 2, FEWEST_REGISTERS)
    is_limited = module.target.vendor == "nvidia" and program.places and limit < module.target.max_registers
    resident = module.target.register_file // (limit * program.threads) if is_limited else 0
    return module.text(program.blocks, program.threads, blocks_per_unit=resident if resident > 1 else None)


class TilePrinter:
    def __init__(self, module: Module, program: TileProgram) -> None:
        self.module, self.program = module, program
        self.pointers: dict[Memory, str] = {**module.pointers}  # type: ignore[dict-item]
        self.names: ChainMap[object, str] = ChainMap()  # of expressions, variables and addresses, as far as they reach

    def kernel(self) -> None:
        module, program, pools = self.module, self.program, {}
        module.reach(program.blocks * program.threads + module.target.wave)
        if program.places:
            module.line("shared = fx.SharedAllocator()")
        for dtype, size in program.shared.items():
            pools[dtype] = self.module.assign(
                f"shared_{dtype}", f"blocks.shared_array(shared, {type_name(dtype)}, {size})"
            )
        for tile, start in program.places.items():
            self.pointers[tile] = self.module.assign(f"{tile.name}_tile", f"{pools[tile.dtype]} + {start}")
        if program.variables:
            self._unpack(program.variables, BLOCK)
        self._block(program.body)

    def _unpack(self, variables: Sequence[Variable], position: str) -> None:
        extents: list[Extent] = [v.extent for v in variables]
        rest = position
        for k in reversed(range(len(variables))):
            self.module.reach(extents[k])
            text = f"{rest} % {_factor(extents[k])}" if k else rest
            self.names[variables[k].name] = self.module.assign(variables[k].name, text)
            rest = self.module.assign("rest", f"{rest} // {_factor(extents[k])}") if k else rest

    def _block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Barrier):
                self.module.line("fx.barrier()")
            elif isinstance(statement, Threads):
                self._threads(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, Write):
                self._write(statement)
            elif isinstance(statement, Constant):
                self.names[statement] = number(statement.value, statement.dtype)
            elif isinstance(statement, Part):
                self.names[statement] = self._part(statement)
            elif isinstance(statement, Expr):
                self.names[statement] = self.module.assign(*self._spell(statement))

    def _threads(self, loop: Threads) -> None:
        module, threads, wave, outer = self.module, self.program.threads, self.module.target.wave, self.names
        self.names = outer.new_child()
        module.reach(loop.count + threads)
        count = _factor(loop.count)
        if loop.halo:
            self.names[LANE] = lane = self.module.assign(LANE, f"{_THREAD} % {wave}")
            waves = f"({BLOCK} * {threads // wave} + {_THREAD} // {wave})"
            self.names[POSITION] = position = self.module.assign(
                POSITION, f"{waves} * {wave - sum(loop.halo)} + {lane}"
            )
            # A lane past the end repeats the last one's work, since its neighbours' shuffles need it to take part.
            self._unpack(loop.variables, self.module.assign(POSITION, f"fx.min({position}, Index({count} - 1))"))
            self._block(loop.body)
        else:
            position, each = module.fresh(POSITION), module.fresh("each_thread")
            with module.block(f"def {each}({position}, _=()):"):
                self._unpack(loop.variables, position)
                self._block(loop.body)
                module.line("return ()")
            if loop.whole_grid or loop.count <= threads:
                position = self.module.assign(
                    POSITION, f"{BLOCK} * {threads} + {_THREAD}" if loop.whole_grid else _THREAD
                )
                module.line(f"fx.branch({position} < {count}, lambda: {each}({position}), lambda: ())")
            else:
                module.line(f"fx.loop({_THREAD}, Index({count}), Index({threads}), {each}, (), unroll=1)")
        self.names = outer

    def _loop(self, loop: Loop) -> None:
        module, outer = self.module, self.names
        carried = [module.fresh("carried") for _ in loop.carried]
        initial = tuple_of([self.names[value] for value in loop.initial])
        self.names = outer.new_child(dict(zip(loop.carried, carried, strict=True)))
        self.names[loop.counter.name] = counter = module.fresh(loop.counter.name)
        module.reach(loop.counter.extent)
        each = module.fresh(f"each_{loop.counter.name}")
        with module.block(f"def {each}({counter}, state):"):
            if carried:
                module.line(f"{tuple_of(carried)} = state")
            self._block(loop.body)
            module.line(f"return {tuple_of([self.names[value] for value in loop.following])}")
        self.names = outer
        call = f"fx.loop(Index(0), Index({loop.counter.extent}), Index(1), {each}, {initial}, unroll=1)"
        if carried:
            self.names[loop] = self.module.assign("last", call)
        else:
            module.line(call)

    def _part(self, part: Part) -> str:
        (source,) = part.operands
        if isinstance(source, Fetch):
            name = self.names[source]
            return name if source.width == 1 else self.module.assign("element", f"{name}[{part.position}]")
        return f"{self.names[source]}[{part.position}]"

    def _spell(self, expr: Expr) -> tuple[str, str]:
        """A hint for the expression's name, and its text."""
        operands = [self.names[operand] for operand in expr.operands]
        if isinstance(expr, Apply):
            return expr.function, application(expr.function, operands, expr.dtype)
        if isinstance(expr, Holds):
            return "inside", self.module.not_negative(self._named(expr.indices[0]))
        if isinstance(expr, IndexValue):
            return "index", self.module.index_value(self._named(expr.indices[0]), expr.dtype)
        if isinstance(expr, Shuffle):
            direction = "down" if expr.distance > 0 else "up"
            return "beside", f"fx.shuffle_{direction}({operands[0]}, {abs(expr.distance)}, {self.module.target.wave})"
        assert isinstance(expr, Fetch)
        return (
            f"from_{self.pointers[expr.memory]}",
            f"blocks.load({self._address(expr)}, {_live(expr.width, operands)})",
        )

    def _write(self, write: Write) -> None:
        values, conditions = write.operands[: write.width], [self.names[e] for e in write.operands[write.width :]]
        # A conversion of the whole vector packs two narrow elements in one instruction.
        sources = [e.operands[0] for e in values if isinstance(e, Apply) and e.function == "cast"]
        if (
            1 < len(sources) == write.width
            and len({e.dtype for e in sources}) == 1
            and all(e in self.names for e in sources)
        ):
            text = f"{self._vector(sources)}.to({type_name(write.dtype)})"
        else:
            text = self._vector(values)
        self.module.line(f"blocks.store({self._address(write)}, {text}, {_live(write.width, conditions)})")

    def _vector(self, elements: Sequence[Expr]) -> str:
        names = [self.names[element] for element in elements]
        return names[0] if len(names) == 1 else f"fx.Vector.from_elements([{', '.join(names)}])"

    def _address(self, access: Fetch | Write) -> str:
        """A pointer that neighbouring accesses share, and the static distance from it."""
        base, distance = split_constant(access.indices[0])
        low = min(base.least, 0)  # indices are unsigned
        if not base.terms and not base.constant:
            return f"{self.pointers[access.memory]}, {distance}"
        if (access.memory, base) not in self.names:
            text = f"{self.pointers[access.memory]} + ({self.module.index(self._named(base - low))})"
            self.names[access.memory, base] = self.module.assign("line", text)
        return f"{self.names[access.memory, base]}, {distance + low}"

    def _named(self, index: Index) -> Index:
        return index.substitute(lambda v: variable(self.names[v.name], v.extent))


def _factor(extent: Extent) -> str:
    return str(extent) if isinstance(extent, int) else f"({extent})"


def _live(width: int, conditions: Sequence[str]) -> str:
    return f"blocks.Live({width})" + "".join(f".where({condition})" for condition in conditions)
