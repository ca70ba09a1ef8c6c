"""Where a program's temporaries lie."""

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.runtime.program import workspace


@pytest.mark.parametrize("large", [1 << 20, 500])
def test_buffers_that_live_at_once_never_share_bytes(monkeypatch, large):
    monkeypatch.setattr(workspace, "LARGE_BYTES", large)
    random, hosted = np.random.default_rng(0), 0
    for _ in range(50):
        firsts = np.sort(random.integers(0, 12, 15))
        lives = [(int(at), int(at + random.integers(0, 4)), int(random.integers(0, 2000))) for at in firsts]
        outputs = [(int(random.integers(0, 16)), int(random.integers(0, 5000))) for _ in range(2)]
        places, total = workspace.place_temporaries(lives, outputs)
        assert total <= workspace.pack(lives)[1]
        hosted += sum(host is not None for host, _ in places)
        for step in range(16):
            owners = {k: np.full(size, int(step >= first)) for k, (first, size) in enumerate(outputs)}
            owners[None] = np.zeros(total, int)
            for (first, last, size), (host, offset) in zip(lives, places, strict=True):
                assert offset % 256 == 0 and offset + size <= len(owners[host])
                owners[host][offset : offset + size] += first <= step <= last
            assert all(each.max(initial=0) <= 1 for each in owners.values())
    assert bool(hosted) == (large == 500)


def test_memory_is_reused_and_large_temporaries_leave_no_gaps():
    assert workspace.pack([(0, 1, 1000), (1, 2, 1000), (2, 3, 1000)]) == ([0, 1024, 0], 2024)
    growing = [(0, 1, 1 << 20), (1, 2, 2 << 20), (2, 3, 3 << 20)]
    assert workspace.place_temporaries(growing, [])[1] == 5 << 20 < workspace.pack(growing)[1]


def test_a_temporary_lies_in_an_output_that_is_written_later(monkeypatch, target):
    monkeypatch.setattr(workspace, "LARGE_BYTES", 1024)

    def function(x):
        return fg.flip(fg.flip((x * 2).named("first"), 0).named("second"), 1) + 1

    x = np.random.default_rng(0).standard_normal((32, 24), np.float32)
    program = fg.jit(function).compile(x, schedule=lambda s: [s[name].compute_root() for name in ("first", "second")])
    assert program.buffers.workspace_bytes == x.nbytes and len(program.buffers.temporaries) == 2
    for _ in range(3):  # on a GPU, later calls play a tape
        np.testing.assert_array_equal(program(x), x[::-1, ::-1] * 2 + 1)
