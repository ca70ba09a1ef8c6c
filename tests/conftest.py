"""What every test gets: the sanitizer, a cache folder for this run, and the `target` fixture."""

import gc
import os
import shutil
import sys
import tempfile
from collections import defaultdict

import pytest

from flydsl.targets import TARGETS
from tests.support import rotation

DEFAULT_TARGETS = "gfx942,gfx1100,sm_90"
EMULATED = os.environ.get("HIP_EMULATOR_ARCH")  # the chip, when this process runs under tests/amd_emulator


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        default=EMULATED or os.environ.get("FLYDSL_TEST_TARGETS") or DEFAULT_TARGETS,
        help="the targets of the `target` fixture, with commas, or `all` (also FLYDSL_TEST_TARGETS)",
    )
    parser.addoption("--rotate", action="store_true", help="deal the cases of each test among the targets")


def pytest_configure(config):
    gc.set_threshold(50_000, 20, 20)  # compilers make many objects and few cycles
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    if not (cache := os.environ.get("FLYDSL_TEST_CACHE")):  # workers and emulated runs share the first process's
        cache = tempfile.mkdtemp(prefix="flydsl-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
        patch.setenv("FLYDSL_TEST_CACHE", cache)
    patch.setenv("FLYDSL_RUNTIME_CACHE_DIR", cache)
    patch.setenv("FLYDSL_COMPILE_WORKERS", "0")  # they would not see what a test has patched
    patch.setenv("FLYDSL_SANITIZE", os.environ.get("FLYDSL_SANITIZE", "1"))
    for name in ("ARCH", "FLYDSL_GPU_ARCH", "HSA_OVERRIDE_GFX_VERSION", "COMPILE_ONLY", "FLYDSL_RUNTIME_RUN_ONLY"):
        patch.delenv(name, raising=False)


def pytest_generate_tests(metafunc):
    """A test that names its own targets in a `parametrize` mark keeps them."""
    if "target" in metafunc.fixturenames and not _names_its_targets(metafunc.definition):
        chosen = metafunc.config.getoption("--targets")
        names = list(TARGETS) if chosen == "all" else [name.strip() for name in chosen.split(",")]
        if unknown := set(names) - set(TARGETS):
            raise pytest.UsageError(f"--targets: unknown {sorted(unknown)}; use some of {', '.join(TARGETS)}")
        metafunc.parametrize("target", names, indirect=True)


def _names_its_targets(node):
    return any("target" in _argument_names(mark) for mark in node.iter_markers("parametrize"))


def _argument_names(mark):
    names = mark.args[0] if mark.args else mark.kwargs["argnames"]
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


@pytest.fixture
def target(request):
    """The name of a target, which is also the default target for the length of the test."""
    return request.param


@pytest.fixture
def device(target):
    """The real or emulated GPU that runs `target`. Skips the test when there is none."""
    from flydsl.runtime.placement import matching_gpu

    return matching_gpu(TARGETS[target]) or pytest.skip(f"needs a {target} GPU")


def _target_of(item):
    name = str(getattr(getattr(item, "callspec", None), "params", {}).get("target"))
    return name if name in TARGETS else None


@pytest.fixture(autouse=True)
def _default_target(request, monkeypatch):
    if name := _target_of(request.node):
        monkeypatch.setenv("FLYDSL_GPU_ARCH", name)


@pytest.fixture(autouse=True)
def _own_warm_start(request):
    """A test that patches a pass or a planner must not get another test's graphs and programs."""
    if torch := sys.modules.get("torch"):
        torch.compiler.config.cache_key_tag = request.node.nodeid


def _left_to_other_targets(items):
    groups = defaultdict(dict)
    for item in items:
        if (target := _target_of(item)) and not _names_its_targets(item):
            groups[item.nodeid.partition("[")[0], target][item.callspec.id.replace(target, "", 1)] = item
    for (test, target), cases in groups.items():
        kept = rotation.runs_on(test, cases, target, emulated=bool(EMULATED))
        yield from (item for case, item in cases.items() if case not in kept)


def pytest_collection_modifyitems(config, items):
    dropped = set(_left_to_other_targets(items)) if config.getoption("--rotate") else set()
    if EMULATED:  # tests of other targets would only run on the simulator again
        dropped.update(item for item in items if _target_of(item) not in (None, EMULATED))
    config.hook.pytest_deselected(items=[item for item in items if item in dropped])
    items[:] = [item for item in items if item not in dropped]


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of PyTorch


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A marked test proves nothing about machine code unless the emulator's log grows."""
    log = os.environ.get("HIP_EMULATOR_LOG")
    if not (log and os.path.exists(log) and item.get_closest_marker("emulated")):
        return (yield)
    before = os.path.getsize(log)
    result = yield
    if os.path.getsize(log) == before:
        pytest.fail("marked `emulated`, but it launched no code object")
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
