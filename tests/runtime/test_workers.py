"""Kernels that other processes trace."""

import threading

import numpy as np
import pytest

import flydsl.graph as fg
from flydsl.errors import ArgumentError, TraceError
from flydsl.runtime.program import steps, workers
from flydsl.runtime.program.program import compile_function


@pytest.fixture(autouse=True)
def one_worker(monkeypatch, tmp_path):
    monkeypatch.setenv("FLYDSL_COMPILE_WORKERS", "1")
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "BACKLOG", 1)
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.1)
    monkeypatch.setattr(workers, "_pool", workers._Pool())
    steps._cached.cache_clear()
    yield
    for thread in workers._pool._threads:
        thread.join()
    steps._cached.cache_clear()


def function(x):
    return fg.cumulative_sum(fg.sum(x, 0) * 3), fg.max(x, 1)


X = np.random.default_rng(0).standard_normal((37, 19), np.float32)


def compile_lazily():
    return compile_function(fg.jit(function).trace(X), "gfx942", lazy=True)


def check(program):
    for found, expected in zip(program(X), (np.cumsum(X.sum(0) * 3), X.max(1)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_worker_traces_kernels_and_generates_their_code(monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "_trace", None)  # so this process cannot
    made = threading.Semaphore(0)
    with workers.batch(binaries=True) as batch:
        program = compile_lazily()
        for launcher in batch.launchers:
            launcher.when_made(made.release)
        assert all(made.acquire(timeout=300) for _ in batch.launchers)
    assert len(list(tmp_path.glob("binaries/*"))) == len(program.kernels) > 1
    check(program)


@pytest.mark.parametrize("python", ["/bin/false", "/no/such/python"])
def test_a_worker_that_fails_costs_only_time(monkeypatch, python):
    monkeypatch.setattr("sys.executable", python)
    check(compile_lazily())


def test_an_error_is_raised_by_the_compilation(monkeypatch):
    def refuse(*_):
        raise TraceError("refused")

    monkeypatch.setattr("sys.executable", "/bin/false")
    monkeypatch.setattr(steps, "_trace", refuse)
    with pytest.raises(TraceError, match="refused"):
        compile_lazily()


def test_a_bad_count_is_refused(monkeypatch):
    monkeypatch.setenv("FLYDSL_COMPILE_WORKERS", "many")
    with pytest.raises(ArgumentError, match="FLYDSL_COMPILE_WORKERS"):
        compile_lazily()
