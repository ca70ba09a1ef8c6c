"""No module of `graph` or `dsl` imports itself by way of others: at its top, in a function or through a proxy."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# These name a class of a later module, and only for the type checker.
FOR_TYPES = {
    ("flydsl.graph.tracing.tensor", "flydsl.graph.tracing.builder"),
    ("flydsl.dsl.convert", "flydsl.dsl.numeric"),
    ("flydsl.dsl.launcher", "flydsl.dsl.kernel"),
    ("flydsl.dsl.layout.svg", "flydsl.dsl.layout.types"),
    ("flydsl.dsl.operand", "flydsl.dsl.numeric"),
    ("flydsl.dsl.pointer", "flydsl.dsl.tensor"),
}


def imported(node, modules, for_types=False):
    """Each module that is imported under `node`, and whether only the type checker does so."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, for_types) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        names = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from ((name if name in modules else node.module, for_types) for name in names)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("LazyModule", "import_module")):
        yield getattr(node.args[0], "value", None), for_types
    is_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in ast.iter_child_nodes(node):
        yield from imported(child, modules, for_types or (is_guard and child in node.body))


def check_for_cycles(sources):
    edges = {
        module: {
            other
            for other, for_types in imported(ast.parse(source), sources)
            if other in sources and not (for_types and (module, other) in FOR_TYPES)
        }
        for module, source in sources.items()
    }
    graphlib.TopologicalSorter(edges).prepare()


def sources_of(package):
    paths = (ROOT / "flydsl" / package).rglob("*.py")
    return {".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p.read_text() for p in paths}


@pytest.mark.parametrize("package", ["graph", "dsl"])
def test_a_package_has_no_import_cycle(package):
    check_for_cycles(sources_of(package))


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("graph.tracing.tensor", "import flydsl.graph as fg"),
        ("graph.tracing.tensor", "def f():\n from flydsl.graph.ops import indexing"),
        ("dsl.pointer", "tensor = trace.LazyModule('flydsl.dsl.tensor')"),
    ],
)
def test_a_cycle_is_noticed(module, line):
    sources = sources_of(module.partition(".")[0])
    sources[f"flydsl.{module}"] += line
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(sources)


def test_scalars_have_their_operators_whichever_module_is_imported():
    code = "from flydsl.dsl.numeric import Int32; assert int(-Int32(7) % 3) == 2"
    subprocess.run([sys.executable, "-c", code], check=True)
