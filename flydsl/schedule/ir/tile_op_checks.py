"""The verifier of the statements on whole tiles. A failure is a fault of flydsl's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from flydsl.errors import CompileError
from flydsl.schedule.ir.region import Store
from flydsl.schedule.ir.scalar import Contraction, Expr, Prefix, Reduction, in_order
from flydsl.schedule.ir.tile_ops import Accumulate, Compute, Distribute, Privatize, ScanRows, StoreRows, TileLoop
from flydsl.schedule.ir.tiles import Barrier, Statement, TileProgram


def verify_tile_ops(program: TileProgram, stores: Sequence[Store]) -> None:
    """Each store is made once, after all that it waits for, and a loop's steps do not meet in shared memory."""
    verifier = _Verifier()
    verifier.block(program.body, set())
    _require(not verifier.tiles or verifier.stored == Counter(stores), "a store is missing, or is made twice")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise CompileError(f"invalid tile program: {problem}")


class _Verifier:
    def __init__(self) -> None:
        self.tiles = 0
        self.stored: Counter[Store] = Counter()
        self.finished: set[Expr] = set()

    def block(self, body: Sequence[Statement], carried: set[Expr]) -> None:
        for statement in body:
            if isinstance(statement, Distribute | Privatize):
                self.tiles += isinstance(statement, Distribute)
                self.block(statement.body, carried)
            elif isinstance(statement, TileLoop):
                self.loop(statement)
            elif isinstance(statement, Accumulate):
                _require(carried.issuperset(statement.sums), "no loop carries a sum")
                self.finish(statement.sums)
            elif isinstance(statement, ScanRows):
                _require(statement.carry != "loop" or carried.issuperset(statement.scans), "no loop carries a scan")
                self.finish(statement.scans)
            elif isinstance(statement, Compute | StoreRows):
                # A thread that has a row to itself scans it in whichever pass needs the result.
                is_alone = isinstance(statement, Compute) and statement.scope == "thread"
                self.ready((root for store in statement.stores for root in store.roots), is_alone)
                self.stored.update(statement.stores)
                self.finish(getattr(statement, "reductions", ()), is_alone)

    def loop(self, loop: TileLoop) -> None:
        self.block(loop.body, {value for state in loop.carried for value in state})
        shared = (s for s in loop.body if isinstance(s, Compute) and s.scope not in ("thread", "warp"))
        exchanges = sum(bool(s.reductions) for s in shared)
        is_exposed = exchanges == 1 or any(isinstance(statement, ScanRows) for statement in loop.body)
        _require(not is_exposed or isinstance(loop.body[-1], Barrier), "a barrier is missing")

    def finish(self, values: Sequence[Expr], scans_inline: bool = False) -> None:
        self.ready((operand for value in values for operand in value.operands), scans_inline)
        self.finished.update(values)

    def ready(self, roots: Iterable[Expr], scans_inline: bool) -> None:
        waits = Reduction | Contraction if scans_inline else Reduction | Contraction | Prefix
        open_ = (e for e in in_order(roots, self.finished.__contains__) if isinstance(e, waits))
        _require(not any(open_), "a value is used before the pass that finishes it")
