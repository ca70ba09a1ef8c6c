"""A built wheel works by itself: outside the checkout, and without the optional packages."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BEFORE = """
import sys
sys.modules.update(dict.fromkeys(["torch", "hip", "cuda"]))  # importing one of these now fails
"""
AFTER = """
import pathlib, flydsl.kernels.norm

wide = (x + residual).astype(np.float64)
np.testing.assert_allclose(y, wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6), rtol=1e-5)
ours = [module for name, module in sys.modules.items() if name.startswith("flydsl") and module.__file__]
assert all(pathlib.Path(module.__file__).is_relative_to(sys.path[0]) for module in ours)
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The wheel's files. It is built from a copy, so that nothing is left in the checkout or taken from `build`."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheel")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for name in ("flydsl", "kernels"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def test_the_wheel_holds_the_package_and_nothing_else(unpacked):
    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    kernels = {"kernels" / path for path in modules(ROOT / "kernels")}
    assert modules(unpacked / "flydsl") == modules(ROOT / "flydsl") | kernels
    assert (unpacked / "flydsl" / "py.typed").exists()
    assert [path.name for path in unpacked.iterdir() if path.is_dir() and path.suffix != ".dist-info"] == ["flydsl"]


def test_the_readmes_first_example(unpacked):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    (script := unpacked / "first.py").write_text(BEFORE + example + AFTER, encoding="utf-8")
    run = subprocess.run([sys.executable, script], cwd=unpacked, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "gfx942" in run.stdout
