"""Prints the `Geometry` layout, in which teams of threads sweep along rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from flydsl.lower.layout_printer import LayoutPrinter
from flydsl.lower.module import Module
from flydsl.lower.passes import Passes, Source
from flydsl.lower.scope import ELEMENT, Scope
from flydsl.lower.spelling import tuple_of, type_name
from flydsl.schedule.fusion.rewrites import builtin_of
from flydsl.schedule.fusion.splitting import PART
from flydsl.schedule.ir.index import ZERO, variable
from flydsl.schedule.ir.scalar import COL, ROW, Expr, Load, Part, Prefix, Reduced, Reduction
from flydsl.schedule.ir.sorts import Sorted
from flydsl.schedule.ir.tile_ops import Accumulate, Compute, Distribute, Keep, Prefetch, ScanRows, StoreRows, TileLoop
from flydsl.schedule.ir.tiles import Statement
from flydsl.schedule.plans.records import ReductionAtomic
from flydsl.schedule.plans.rows.choose_scan import look_back_digits, look_back_words
from flydsl.schedule.plans.rows.geometry import Geometry, ceil_div, in_run
from flydsl.sizes import is_dynamic, provably_le


class RowsPrinter(LayoutPrinter):
    def __init__(self, module: Module, tile: Distribute, block: str) -> None:
        super().__init__(module, tile, block)
        self.kernel = module.kernel
        g = self.geometry = cast(Geometry, tile.layout)
        self.row_width, self.col_width = (g.width, 1) if g.strided else (1, g.width)
        self.lanes = g.lanes_needed(module.target)
        self.interleaves = self.region.commutative and not self.region.scans
        self.head_last = g.shift != ZERO and self.interleaves and (is_dynamic(self.lanes) or not is_dynamic(g.length))
        self.groups = ceil_div(self.region.rows, g.rows)
        self.row_count = ceil_div(self.region.rows, self.row_width)
        self.place = {ROW: variable("row", self.row_count) * self.row_width + variable(ELEMENT, self.row_width)}
        self.outer = Scope(module, [self.place], self.row_width, "live")
        self.passes = Passes(self.outer, lambda: self._step_scope("at.live"))
        self.states: dict[Expr, tuple[str, str]] = {}  # the reducer and the state of each sum that a loop carries
        self.look_back = next((module.pointers[buffer] for buffer, _ in self.kernel.scratch), None)

    def _step_scope(self, live: str) -> Scope:
        g = self.geometry
        col = variable("at.col", g.vectors) * self.col_width + variable(ELEMENT, self.col_width) - g.shift
        runs = [{COL: in_run(self.region, g.run)}] if g.run else []
        return Scope(self.module, [*runs, {COL: col}, self.place], g.width, live, self.outer)

    def print(self) -> None:
        g, module = self.geometry, self.module
        threads, sharing = g.walkers, g.walkers // g.lanes
        module.reach(max((g.steps + 1) * threads * g.width, g.groups * g.rows))

        options = ", interleaved=True" * g.strided + f", cluster={g.cluster}, exchanges={g.exchanges}" * (g.cluster > 1)
        module.need_allocator()
        module.line(f"team = blocks.Team(shared, {g.row_threads}, {module.extent(self.lanes)}{options})")
        # A reduction that does not commute needs each thread's columns to be one run.
        strides = (1, self.lanes * sharing) if self.region.commutative else (g.steps, 1)
        layout = f"fx.make_layout({(threads, g.steps)}, {strides})"
        module.line(f"layout = {f'blocks.scan_layout(team, {g.steps}, {sharing})' if self.region.scans else layout}")
        body = list(self.tile.body)
        prefetch = self._prefetch(cast(Prefetch, body.pop(0))) if isinstance(body[0], Prefetch) else None
        if self.look_back:
            meanwhile = f", {prefetch}" if prefetch else ""
            module.line(f"block = Index(blocks.take_ticket(shared, {self.look_back}{meanwhile}))")
        else:
            if prefetch:
                module.line(f"{prefetch}()")
            module.line("block = block_number")
        self._locate()
        if isinstance(body[0], TileLoop):
            self.statements(body)
        else:
            self._rows("block", body)

    def _sweep(self, *options: str) -> None:
        g = self.geometry
        unroll = [] if g.residence == "registers" else [f"unroll={g.unroll}"]
        unroll += [f"batch={g.steps - g.parked}"] if g.parked else []
        if is_dynamic(self.lanes) and self.interleaves:
            filled = self.region.cols // self.col_width - self.head_last
            unroll += [f"whole={sum(provably_le((step + 1) * self.lanes, filled) for step in range(g.steps))}"]
        arguments = ", ".join([f"width={self.col_width}", *unroll, *options, "index=Index"])
        self.module.line(f"sweep = blocks.Sweep({self.module.extent(g.length)}, layout, thread, {arguments})")

    def _locate(self) -> None:
        """From `block` to its group of rows, its part of them, and the thread's place along a row."""
        g = self.geometry
        sharing = 1 if g.serial else g.cluster * g.sharing
        # Blocks that start together should read memory that lies together.
        if sharing != 1 and g.strided and g.cluster == 1:
            self.module.line(f"part, block = block // {self.groups}, block % {self.groups}")
        elif sharing != 1:
            self.module.line(f"block, part = block // {sharing}, block % {sharing}")
        self.module.line(f"thread = Index(team.lane){f' + part * {g.lanes}' if sharing != 1 and not g.run else ''}")

    def _enter(self, group: str, may_overrun: bool = False) -> None:
        g, module, rows = self.geometry, self.module, self.region.rows
        module.line(f"row = {group} * {g.row_threads} + Index(team.row)" if g.row_threads > 1 else f"row = {group}")
        ragged = f".of(row, {self.row_width}, {module.extent(rows)})"
        module.line(f"live = blocks.Live{ragged if may_overrun or rows % g.rows else f'({self.row_width})'}")
        options = [f"shift={module.index(g.shift)}"] if g.shift != ZERO else []
        if self.head_last:
            options.append("head_last=True")
        self._sweep("row=live", *options)

    def _prefetch(self, statement: Prefetch) -> str:
        """The function that asks L2 for a later block's rows, so that its loads are short and vary little."""
        g, module, distance = self.geometry, self.module, statement.distance
        scope = self._step_scope("at.live")
        texts = [scope.spell(load, "prefetch").text for load in statement.loads if scope.is_run(load)]
        with module.block("def ahead(block):"):
            self._locate()
            self._enter("block")
            for text in texts:
                module.line(f"sweep.run(lambda at: {text}, [])")
        within = f"block_number < {g.launched - distance}"
        if not provably_le(distance, g.launched):
            within = f"block_number + {distance} < {g.launched}"
        name = module.fresh("prefetch")
        with module.block(f"def {name}():"), module.block(f"if {within}:"):
            module.line(f"ahead(block_number + {distance})")
        return name

    def _rows(self, group: str, body: Sequence[Statement]) -> None:
        self._enter(group)
        self.statements(body)

    def compute(self, statement: Compute) -> None:
        module, reductions = self.module, statement.reductions
        body = self.passes.body(statement.stores, [e for reduction in reductions for e in reduction.operands])
        if not reductions:
            module.line(f"sweep.run({body})")
            return
        reducer, names = module.fresh("reducer"), self._name_results(reductions)
        module.line(f"{reducer} = {module.reducer(reductions)}")
        module.line(f"{tuple_of(names)} = team.reduce(sweep.reduce({body}, {reducer}), {reducer})")
        self._store_partials(reductions, names, self.outer, "team.leads")

    def store_rows(self, statement: StoreRows) -> None:
        for store in statement.stores:
            self.outer.write(store, "team.leads")

    def keep(self, statement: Keep) -> None:
        self.passes.loads(statement.values)
        if statement.memory == "shared":
            self._keep_shared(statement.values)
            return
        names = [self.passes.source(load).name for load in statement.values]
        self.module.line(f"{tuple_of(names)} = sweep.keep({', '.join(names)})")

    def _keep_shared(self, loads: Sequence[Expr]) -> None:
        self.passes.loads(self.region.passes[0])  # what the first pass reads once is asked for before the wait
        names = [self.passes.source(load, deferred=True).name for load in loads]
        self.passes.sources |= {load: Source(name, is_vector=True) for load, name in zip(loads, names, strict=True)}
        dtypes = ", ".join(type_name(load.dtype) for load in loads)
        self.module.line(f"{tuple_of(names)} = sweep.keep_shared(shared, [{dtypes}], {', '.join(names)})")

    def scan_rows(self, statement: ScanRows) -> None:
        """The results become sources for the later passes."""
        g, module, scans = self.geometry, self.module, statement.scans
        if isinstance(scans[0], Sorted):
            self._sort(scans[0])
            return
        terms = [e for scan in scans for e in scan.operands]
        deferred = [load for load in self.passes.loads(terms) if load not in self.passes.sources] if g.parked else []
        for load in deferred:
            self.passes.source(load, deferred=True)
        body, reducer = self.passes.body([], terms), module.fresh("reducer")
        for load in deferred:
            del self.passes.sources[load]
        module.line(f"{reducer} = {module.reducer(scans)}")
        arguments = f"{body}, {reducer}, team, {[scan.exclusive for scan in scans for _ in scan.operands]}"
        if statement.carry == "grid":
            (radix, counts), words = look_back_digits(g), look_back_words(g)
            module.reach(g.groups * g.row_threads * words)
            memory = f"{self.look_back} + (row * {words} + 1)"
            module.line(
                f"carry = blocks.LookBack(team, {reducer}, {memory}, part, {counts}, {radix}, {self.row_width})"
            )
        if statement.carry:
            arguments += ", carry"
        if statement.parked:
            arguments += f", parked={statement.parked}"
        if statement.carry == "grid" and not g.strided and all(scan.combiner.builtin for scan in scans):
            arguments += ", total_first=True"  # which combines more often, and so is for cheap combiners
        names = {(scan, k): module.fresh("scanned") for scan in scans for k in range(len(scan.operands))}
        module.line(f"{tuple_of(list(names.values()))} = sweep.scan({arguments})")
        for part in self.region.exprs:
            if isinstance(part, Part) and isinstance(scan := part.operands[0], Prefix) and scan in scans:
                self.passes.sources[part] = Source(names[scan, part.position], is_vector=True)

    def _sort(self, sort: Sorted) -> None:
        body = self.passes.body([], sort.operands)
        ordered = self.module.assign("ordered", f"blocks.sort_row(sweep, {body}, team, {type_name(sort.dtype)})")
        for part in self.region.exprs:
            if isinstance(part, Part) and part.operands[0] is sort:
                self.passes.sources[part] = Source(ordered, is_vector=True)

    def tile_loop(self, loop: TileLoop) -> None:
        (self._parts_in_turn if loop.kind == "serial" else self._resident_rows)(loop)

    def _parts_in_turn(self, loop: TileLoop) -> None:
        """The block scans its rows part by part, and carries their total along."""
        g, module = self.geometry, self.module
        module.line(f"running = {module.reducer(self.region.scans)}")
        with module.block("def one_part(part, before):"):
            module.line(f"thread = Index(team.lane) + Index(part) * {g.lanes}")
            module.line("carry = blocks.Carry(running, before)")
            self._rows("block", loop.body)
            module.line("return carry.after")
        module.line(f"fx.loop(0, {loop.steps}, 1, one_part, blocks.Carry.start(running, {self.row_width}), unroll=1)")

    def _name_results(self, reductions: Sequence[Reduction]) -> list[str]:
        names = {}
        results = [e for e in self.region.exprs if isinstance(e, Reduced)]
        for reduction in reductions:
            for k in range(len(reduction.operands)):
                users = [e for e in results if e.reduction is reduction and e.position == k]
                label = next((e.label for e in users if e.label), f"row_{builtin_of(reduction) or 'result'}")
                names[reduction, k] = self.module.fresh(label)
                for user in users:
                    self.outer.define(user, names[reduction, k], is_vector=True)
        return list(names.values())

    def _store_partials(
        self, reductions: Sequence[Reduction], names: Sequence[str], scope: Scope, when: str | None
    ) -> None:
        """Leaves partial results for a later kernel, or adds them into memory."""
        partials = [(r, share) for r in reductions for share in self.kernel.partials.get(r, ())]
        for (reduction, share), name in zip(partials, names, strict=False):
            atomic = builtin_of(reduction) if isinstance(self.kernel.plan, ReductionAtomic) else None
            scope.store(share.buffer, share.offset, name, when, atomic)

    def _resident_rows(self, loop: TileLoop) -> None:
        """The block takes many groups of rows in turn, and keeps its sums down the columns in registers."""
        g, module, groups = self.geometry, self.module, cast(Sequence[Sequence[Reduction]], loop.carried)
        self.states = {group[0]: (module.fresh("down"), module.fresh("columns")) for group in groups}
        for group in groups:
            module.line(f"{self.states[group[0]][0]} = {module.reducer(group)}")
        starts = {state: f"sweep.start({reducer})" for reducer, state in self.states.values()}
        if ahead := self._fetch(loop.ahead):
            starts["fetched"] = "fetch(block)"
        states, empty = tuple_of(list(starts)), tuple_of(list(starts.values()))
        with module.block("def one_group(group, states):"):
            module.line(f"{states} = states")
            if ahead:
                module.line(f"{tuple_of(ahead)} = blocks.Sweep.kept(fetched)")
                module.line(f"fetched = fetch(Index(group) + {g.resident})")
            self._rows("Index(group)", loop.body)
            module.line(f"return {states}")

        self._sweep()
        module.line(
            f"{states} = fx.loop(block, Index({self.groups}), Index({g.resident}), one_group, {empty}, unroll=1)"
        )
        module.line(f"{PART} = block * {g.rows} + Index(team.row)")
        with module.block("def leave(at):"):
            for group in groups:
                count = sum(len(reduction.operands) for reduction in group)
                names = [f"{self.states[group[0]][1]}[at.number][{k}]" for k in range(count)]
                self._store_partials(group, names, self._step_scope("at.live"), None)
        module.line("sweep.run(leave, [])")

    def _fetch(self, loads: Sequence[Load]) -> list[str]:
        """Prints the function that loads a group of rows a turn early, if any does. Returns its sources' names."""
        g, module = self.geometry, self.module
        if not loads:
            return []
        module.reach((g.groups + g.blocks) * g.rows)
        with module.block("def fetch(group):"):
            self._enter("group", may_overrun=True)
            names = [self.passes.source(load).name for load in loads]
            module.line(f"return sweep.fetch({', '.join(names)})")
        return names

    def accumulate(self, statement: Accumulate) -> None:
        reducer, state = self.states[statement.sums[0]]
        body = self.passes.body([], [e for reduction in statement.sums for e in reduction.operands])
        self.module.line(f"{state} = sweep.accumulate({body}, {reducer}, {state})")
