from pathlib import Path

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import FlyError


@flyc.kernel
def mistaken(x):
    x[0, 1, 2] = fx.thread_idx.x


@flyc.jit
def launch(x):
    mistaken(x).launch(block=1)


@pytest.mark.parametrize("shown", ["0", "1"])
def test_a_mistake_in_a_kernel_shows_the_tracers_frames_only_on_request(shown, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEBUG_SHOW_STACKTRACE", shown)
    with pytest.raises(FlyError) as caught:
        launch(np.zeros(4, np.int32))
    files = [Path(entry.path).name for entry in caught.traceback]
    assert "mistaken" in [entry.name for entry in caught.traceback]
    assert (files[-1] == Path(__file__).name) == (shown == "0")
