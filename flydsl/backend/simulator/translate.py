"""Translates a kernel's MLIR, once, into a Program. This file has the module's outline and the control flow."""

from __future__ import annotations

import operator

import numpy as np
from mlir import ir

from flydsl.abi import KernelIR
from flydsl.backend.codegen.pipeline import reused_context
from flydsl.backend.simulator import instructions, memory_ops  # noqa: F401 (they register handlers)
from flydsl.backend.simulator.arithmetic import INTEGER_COMPARISONS
from flydsl.backend.simulator.builder import HANDLERS, Builder, handles
from flydsl.backend.simulator.program import Allocation, Block, Program, Step, find_lifetimes
from flydsl.backend.simulator.pure_ops import translate_arithmetic
from flydsl.backend.simulator.reader import Node, Reader, Region
from flydsl.backend.simulator.registers import find_variables
from flydsl.backend.simulator.values import Unsupported, size_in_memory, spread
from flydsl.errors import CompileError
from flydsl.isa.meaning import SHARED

_SIGNED_LESS, _UNSIGNED_LESS = INTEGER_COMPARISONS[2], INTEGER_COMPARISONS[6]


def translate(kernel: KernelIR) -> Program:
    with reused_context(), np.errstate(all="ignore"):
        try:
            module = ir.Module.parse(kernel.text)
        except ir.MLIRError as error:
            raise CompileError(f"the MLIR of {kernel.name} is not valid: {error}") from error
        reader = Reader()
        (device_module,) = module.body.operations
        symbols = reader.region(device_module.regions[0]).nodes
        functions = {node.attribute("sym_name").value: node for node in symbols if node.name == "llvm.func"}
        if kernel.name not in functions:
            raise CompileError(f"the MLIR has no function called {kernel.name}")
        body = functions[kernel.name].regions[0]
        try:
            builder = Builder(reader, kernel.target, find_variables(body, reader))
            static, dynamic = _place_globals(builder, [node for node in symbols if node.name == "llvm.mlir.global"])
            parameters = [(value, reader.type(value)) for value in body.arguments]
        except Unsupported as error:
            raise CompileError(f"the simulator cannot run {error}") from None
        builder.roots = {value: number for number, (value, type) in enumerate(parameters) if type.space is not None}
        _region(builder, body)
    sites = [location for location, _ in builder.sites]
    program = Program(builder.blocks, builder.slots, parameters, sites, static, dynamic, builder.private_bytes)
    find_lifetimes(program)
    return program


def _place_globals(builder: Builder, nodes: list[Node]) -> tuple[int, int]:
    """Gives the end of static shared memory and the start of dynamic, which every array of length zero stands for."""
    end, dynamic_names, dynamic_alignment = 0, [], 1
    for node in nodes:
        name, alignment = node.attribute("sym_name").value, node.number("alignment", 16)
        if node.number("addr_space") != SHARED:
            if node.attribute("constant") is None or not isinstance(node.attribute("value"), ir.StringAttr):
                raise Unsupported(f"the global {name}, which is neither shared memory nor a constant string")
            builder.globals[name] = node.attribute("value").value_bytes
        elif size := size_in_memory(str(node.attribute("global_type").value)):
            start = end + -end % alignment
            end = start + size
            builder.globals[name] = Allocation(SHARED, start, end)
        else:
            dynamic_names.append(name)
            dynamic_alignment = max(dynamic_alignment, alignment)
    start = end + -end % dynamic_alignment
    builder.globals.update(dict.fromkeys(dynamic_names, Allocation(SHARED, start, None)))
    return end, start


def _region(builder: Builder, region: Region) -> list[int]:
    """Gives the operands of the region's terminator."""
    for node in region.nodes:
        if node.name in ("scf.yield", "scf.condition", "llvm.return"):
            return node.inputs
        try:
            if handler := HANDLERS.get(node.name):
                handler(builder, node)
            elif not translate_arithmetic(builder, node, node.name):
                raise Unsupported(f"the operation {node.name}")
        except Unsupported as error:
            raise CompileError(f"the simulator cannot run {error}", location=node.location()) from None
    return []


def _branch(builder: Builder, node: Node, condition: int) -> tuple[Block, int]:
    """Ends the current block with a test, and starts the block for where it holds. The caller sets the successors."""
    block = builder.blocks[-1]
    block.condition, block.site = builder.slot(condition), builder.site(node)
    return block, builder.new_block()


@handles("scf.if")
def _if(builder: Builder, node: Node) -> None:
    test, then = _branch(builder, node, node.inputs[0])
    builder.move(_region(builder, node.regions[0]), node.outputs)
    then_end = builder.blocks[-1]
    join = otherwise = builder.new_block()
    if node.outputs or len(node.regions[1].nodes) > 1:
        builder.move(_region(builder, node.regions[1]), node.outputs)
        join = builder.new_block(fall_through=True)
    test.successors, then_end.successors = (then, otherwise), (join,)


@handles("scf.for")
def _for(builder: Builder, node: Node) -> None:
    start, stop, stride, *initial = node.inputs
    (body,) = node.regions
    index, *carried = body.arguments
    builder.move([start, *initial], body.arguments)
    header = builder.new_block(fall_through=True)
    more = builder.new_slot()
    builder.pure(_SIGNED_LESS if node.attribute("unsignedCmp") is None else _UNSIGNED_LESS, (index, stop), more)
    test, first = _branch(builder, node, more)
    builder.move(_region(builder, body), carried)
    builder.add(Step(operator.add, (index, builder.slot(stride)), (index,), spread))
    builder.blocks[-1].successors = (header,)
    test.successors = first, builder.new_block()
    builder.move(carried, node.outputs)


@handles("scf.while")
def _while(builder: Builder, node: Node) -> None:
    before, after = node.regions
    builder.move(node.inputs, before.arguments)
    header = builder.new_block(fall_through=True)
    condition, *passed = _region(builder, before)
    test, first = _branch(builder, node, condition)
    builder.move(passed, after.arguments)
    builder.move(_region(builder, after), before.arguments)
    builder.blocks[-1].successors = (len(builder.blocks),)
    builder.blocks.append(Block(successors=(header,), site=test.site, ends_turn=True))
    test.successors = first, builder.new_block()
    builder.move(passed, node.outputs)
