"""Prints a kernel's tile program. Each layout has a printer for the statements under its `Distribute`."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from flydsl.graph.ir.rounding import integer_range
from flydsl.lower.module import BLOCK, Module
from flydsl.lower.scope import ATOMICS
from flydsl.lower.spelling import application, number
from flydsl.schedule.ir.index import ZERO
from flydsl.schedule.ir.kernels import Kernel
from flydsl.schedule.ir.tile_ops import Distribute, Privatize, TileLoop
from flydsl.schedule.ir.tiles import Statement
from flydsl.schedule.plans.families import tile_program
from flydsl.sizes import Extent


def printer_named(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(f"flydsl.lower.{module}"), attribute)


def print_inside(module: Module, kernel: Kernel) -> Extent:
    """Prints a kernel's work for block `block_number` as a part of the module's, and returns its count of blocks."""
    program = tile_program(kernel, module.target)
    assert program
    with module.printing(kernel):
        _grid(module, program.body, BLOCK, program.blocks)
    return program.blocks


def expand(module: Module) -> str:
    program = tile_program(module.kernel, module.target)
    assert program
    if module.backwards:
        module.line(f"{BLOCK} = {module.index(ZERO + (program.blocks - 1))} - {BLOCK}  # the cache still holds the end")
    _grid(module, program.body, BLOCK, program.blocks)
    return module.text(
        program.blocks, program.threads, cluster=program.cluster, blocks_per_unit=program.blocks_per_unit
    )


def _grid(module: Module, body: Sequence[Statement], block: str, blocks: Any) -> None:
    """The statements that say which tiles a block takes. `block` is the name of its number."""
    if len(body) > 1:
        parts = {module.fresh("part"): part for part in body if isinstance(part, Distribute)}
        for name, part in parts.items():
            with module.block(f"def {name}(block):"):
                _grid(module, [part], "block", part.blocks)
        module.line(f"blocks.dispatch({block}, [{', '.join(parts)}], {[part.blocks for part in parts.values()]})")
    elif isinstance(statement := body[0], Privatize):
        _privatize(module, statement, block, blocks)
    elif isinstance(statement, TileLoop):
        run, tiles = module.fresh("run"), sum(part.blocks for part in statement.body if isinstance(part, Distribute))
        with module.block(f"def {run}(block, _):"):
            _grid(module, statement.body, "block", tiles)
        module.reach(tiles + blocks)
        module.line(f"fx.loop({block}, Index({tiles}), Index({blocks}), {run})")
    else:
        assert isinstance(statement, Distribute)
        printer_named(statement.layout.PRINTER)(module, statement, block).print()


def _privatize(module: Module, statement: Privatize, block: str, blocks: Any) -> None:
    store, name = statement.store, module.fresh("bins")
    pointer, dtype, combine = module.pointers[store.buffer], store.buffer.dtype, str(store.combine)
    identity = (-0.0 if dtype.is_float else 0) if combine == "add" else integer_range(dtype)[combine == "minimum"]
    arguments = f"{pointer}, {statement.size}, {statement.copies}, fx.{ATOMICS[combine]}, {number(identity, dtype)}"
    module.line(f"{name} = blocks.Bins(fx.SharedAllocator(), {arguments})")
    module.line(f"{pointer} = {name}.pointer")
    _grid(module, statement.body, block, blocks)
    module.line(f"{name}.flush(lambda left, right: {application(combine, ['left', 'right'], dtype)})")
