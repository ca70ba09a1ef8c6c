"""Imports point one way: each part of the package may use only those listed for it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "flydsl"

LEAVES = {"abi", "dtypes", "errors", "files", "isa", "philox", "sizes", "targets", "version"}
BELOW_RUNTIME = {"graph", "schedule", "lower", "blocks", "dsl", "expr", "backend", "autotune"}
MAY_IMPORT = {
    **{leaf: set() for leaf in LEAVES},
    "autotune": set(),
    "graph": set(),
    "schedule": {"graph"},
    "lower": {"schedule", "graph", "blocks", "expr", "dsl"},
    "blocks": {"expr"},
    "dsl": set(),
    "expr": {"dsl", "compat"},
    "compat": {"dsl", "expr", "blocks", "backend", "runtime"},
    "_mlir": {"compat"},
    "dialects": {"compat", "expr"},
    "utils": {"compat"},
    "backend": set(),
    "runtime": BELOW_RUNTIME,
    "torch": {"runtime", "graph"},
    "compiler": {"dsl", "runtime", "backend", "compat"},
    "kernels": {"graph", "schedule", "blocks", "expr", "compiler", "autotune"},
    "doctor": BELOW_RUNTIME | {"runtime"},
    "cli": BELOW_RUNTIME | {"runtime", "doctor"},
    "__init__": {"autotune"},
    "__main__": {"cli"},
}
# Only inside a function or for the type checker. Calling a decorated function is what reaches upward.
MAY_IMPORT_LATE = {
    "__init__": {"runtime", "compat"},
    "autotune": {"runtime"},
    "dsl": {"runtime"},
    "runtime": {"torch"},
    "torch": {"kernels"},  # a lowering may call a kernel that is written by hand
    "graph": {"runtime", "torch", "dsl"},  # the reference evaluator runs a user's function of `fx` scalars
}


def imports(node, package, late=False):
    """Each part of flydsl that is imported under `node`, with the line, and whether that is put off."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        start = []
        if isinstance(node, ast.ImportFrom):
            start = [*package[: len(package) + 1 - node.level]] if node.level else []
            start += node.module.split(".") if node.module else []
        for alias in node.names:
            top, *rest = [*start, *alias.name.split(".")]
            if top == "flydsl" and rest and rest[0] in MAY_IMPORT:
                yield rest[0], node.lineno, late
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        put_off = isinstance(node, ast.FunctionDef) or (is_for_types and child in node.body)
        yield from imports(child, package, late or put_off)


def wrong_imports(path, source):
    part = path.parts[0].removesuffix(".py")
    allowed = MAY_IMPORT[part] | LEAVES | {part}
    return [
        f"{path}:{line} imports {other}"
        for other, line, late in imports(ast.parse(source), ("flydsl", *path.parts[:-1]))
        if other not in allowed and not (late and other in MAY_IMPORT_LATE.get(part, ()))
    ]


def test_imports_point_down():
    paths = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").rglob("*.py")})  # a search follows no link
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in paths} == set(MAY_IMPORT)
    assert [wrong for path in paths for wrong in wrong_imports(path.relative_to(PACKAGE), path.read_text())] == []


def test_only_tables_of_public_names_import_the_compatibility_package():
    users = {}
    for path in PACKAGE.rglob("*.py"):
        inside, tree = path.relative_to(PACKAGE), ast.parse(path.read_text())
        parts = {part for part, _, _ in imports(tree, ("flydsl", *inside.parts[:-1]))}
        if "compat" in parts and inside.parts[0] != "compat":
            users[str(inside)] = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert "expr/arith.py" in users
    assert {path: defined for path, defined in users.items() if defined} == {"__init__.py": ["load", "compile"]}


@pytest.mark.parametrize(
    ("path", "source", "count"),
    [
        ("blocks/a.py", "import flydsl.expr as fx", 0),
        ("blocks/a.py", "from flydsl.dsl.trace import op", 1),
        ("blocks/a.py", "def f():\n from flydsl import graph, errors, lower", 2),
        ("blocks/b/a.py", "from ...dsl import trace", 1),
        ("dsl/a.py", "import flydsl.runtime.launch.host", 1),
        ("dsl/a.py", "def f():\n import flydsl.runtime.launch.host", 0),
    ],
)
def test_a_wrong_import_is_noticed(path, source, count):
    assert len(wrong_imports(Path(path), source)) == count


def test_heavy_libraries_wait_until_they_are_needed():
    code = "import sys, flydsl.graph, flydsl.schedule, flydsl.expr, flydsl.compiler; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "flydsl.expr" in loaded
    assert {"mlir", "llvmlite", "ml_dtypes", "sympy", "torch", "hip", "cuda"}.isdisjoint(loaded)
