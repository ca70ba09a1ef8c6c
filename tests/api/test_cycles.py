"""No module of `flydsl.graph` imports itself by way of others, whether at its top or inside a function."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A tensor knows its graph, and names that class for the type checker.
FOR_TYPES = ("flydsl.graph.tracing.tensor", "flydsl.graph.tracing.builder")


def imported(source, modules):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else node.module for name in names)


def check_for_cycles(sources):
    edges = {
        module: {other for other in imported(source, sources) if other in sources and (module, other) != FOR_TYPES}
        for module, source in sources.items()
    }
    graphlib.TopologicalSorter(edges).prepare()


def graph_sources():
    paths = (ROOT / "flydsl" / "graph").rglob("*.py")
    return {".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p.read_text() for p in paths}


def test_the_graph_package_has_no_import_cycle():
    check_for_cycles(graph_sources())


@pytest.mark.parametrize("line", ["import flydsl.graph as fg", "def f():\n from flydsl.graph.ops import indexing"])
def test_a_cycle_is_noticed(line):
    sources = graph_sources()
    sources["flydsl.graph.tracing.tensor"] += line
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(sources)
