"""The tutorial's blocks run in order, and check their own results."""

import re
import runpy
import warnings
from pathlib import Path

from tests.support.devices import on_simulator

TEXT = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text(encoding="utf-8")


def test_the_tutorial(target, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tutorial.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)), encoding="utf-8")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        scope = runpy.run_path("tutorial.py")
    untuned = any("was not tuned" in str(warning.message) for warning in heard)
    assert untuned == on_simulator(target) == (scope["tuned"].tuning is None)
    printed = capsys.readouterr().out
    quoted = [
        line.strip() for block in re.findall(r"```text\n(.*?)```", TEXT, re.DOTALL) for line in block.splitlines()
    ]
    assert all(line in printed for line in [*quoted, "blocks of 4,096 threads", "def schedule(s):"] if line != "...")
