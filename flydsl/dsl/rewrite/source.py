"""Finds a function's source, and compiles the rewritten form around the same globals and closure."""

from __future__ import annotations
import __future__

import ast
import difflib
import dis
import functools
import inspect
import linecache
import os
import sys
from types import CellType, CodeType, FunctionType

from flydsl.dsl.rewrite import statements
from flydsl.dsl.rewrite.syntax import PREFIX, RUNTIME
from flydsl.dsl.rewrite.transform import transform

_FUNCTION = f"{PREFIX}function"
_DECISIONS = {*dis.hasjrel, *map(dis.opmap.get, ("UNARY_NOT", "CONTAINS_OP", "IS_OP", "RAISE_VARARGS"))}


def source_lines(function: FunctionType) -> list[str]:
    """The lines of the function's file. Take them when it is defined, before the file can be edited."""
    linecache.checkcache(function.__code__.co_filename)
    return linecache.getlines(function.__code__.co_filename, function.__globals__)


def _parse(code: CodeType, text: str) -> ast.FunctionDef | None:
    indented = text[:1].isspace()
    try:
        tree = ast.parse(f"if 1:\n{text}" if indented else text)
    except SyntaxError:
        return None
    ast.increment_lineno(tree, code.co_firstlineno - 1 - indented)
    function = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
    return function if isinstance(function, ast.FunctionDef) and function.name == code.co_name else None


def _find(code: CodeType) -> CodeType:
    inner = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return inner if inner.co_name == _FUNCTION else _find(inner)


def _show_difference(before: ast.FunctionDef, after: ast.FunctionDef) -> None:
    old, new = (ast.unparse(ast.fix_missing_locations(tree)).splitlines() for tree in (before, after))
    print(*difflib.unified_diff(old, new, before.name, "rewritten", lineterm=""), sep="\n", file=sys.stderr)


@functools.lru_cache(maxsize=1024)
def _compile(code: CodeType, file: str, text: str) -> CodeType | None:
    function = _parse(code, text)
    if function is None:
        return None
    transform(function, file)
    if os.environ.get("FLYDSL_DEBUG_AST_DIFF") == "1":
        _show_difference(_parse(code, text) or function, function)
    # Only the code is wanted. The wrapper makes free variables free, and the class mangles private names as before.
    function.name, function.decorator_list, function.returns = _FUNCTION, [], None
    function.args.defaults, function.args.kw_defaults = [], [None] * len(function.args.kwonlyargs)
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    owner = code.co_qualname.split(".")[-2:-1]
    header = f"def wrapper({', '.join(sorted({*code.co_freevars, RUNTIME}))}):\n"
    in_class = bool(owner) and owner[0].isidentifier()
    module = ast.parse(header + (f" class _{owner[0]}: pass" if in_class else " pass"))
    innermost = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.ClassDef)][-1]
    innermost.body = [function]
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(ast.fix_missing_locations(module), file, "exec", flags=flags, dont_inherit=True)
    return _find(compiled).replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _has_decisions(code: CodeType) -> bool:
    """Most generated functions have nothing to rewrite, and they are long."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not _DECISIONS.isdisjoint(code.co_code[::2]) or any(map(_has_decisions, inner))


def rewritten(function: FunctionType, lines: list[str]) -> FunctionType | None:
    """None if the source is missing, as for a lambda or a function typed at a bare prompt."""
    original = function.__code__
    if original.co_name == "<lambda>" or len(lines) < original.co_firstlineno:
        return None
    if not _has_decisions(original):
        return function
    code = _compile(original, original.co_filename, "".join(inspect.getblock(lines[original.co_firstlineno - 1 :])))
    if code is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True)) | {RUNTIME: CellType(statements)}
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
