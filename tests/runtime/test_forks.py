"""A child that is forked while, or just after, other threads compile."""

import ctypes
import os
import signal
import threading

import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.graph as fg
from flydsl.graph.tracing.jit import JitFunction
from tests.support.launchers import store

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")


def stored(launch):
    out = np.zeros(1, np.float32)
    launch(out)
    return out[0]


def in_a_child(check):
    """Starts it, and returns what waits for its exit status."""
    if child := os.fork():
        return lambda: os.waitpid(child, 0)[1]
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        os._exit(not check())
    finally:
        os._exit(2)


def test_a_fork_waits_until_a_thread_has_let_go_of_the_context():
    libc = ctypes.CDLL(None)

    def compile_and_linger():
        stored(flyc.jit(lambda out: store(out, 1)))
        # A destructor like MLIR's, which runs after `join` returns, but a slow one.
        libc["__cxa_thread_atexit_impl"](libc.usleep, ctypes.c_void_p(300_000), libc.usleep)

    (thread := threading.Thread(target=compile_and_linger)).start()
    thread.join()
    status = in_a_child(lambda: stored(flyc.jit(lambda out: store(out, 2))) == 2)
    assert not os.path.exists(f"/proc/self/task/{thread.native_id}") and status() == 0


def test_a_child_takes_over_the_locks_of_a_trace_that_is_under_way():
    parent, has_begun, may_end = os.getpid(), threading.Event(), threading.Event()

    def pause():
        if os.getpid() == parent:
            with getattr(JitFunction._dispatcher, "lock", threading.Lock()):  # as in a function's first call
                has_begun.set()
                may_end.wait()
        return 3

    launch = flyc.jit(lambda out: store(out, pause()))
    (thread := threading.Thread(target=stored, args=(launch,))).start()
    has_begun.wait()
    status = in_a_child(lambda: fg.jit(fg.negative)(stored(launch)) == -3)
    may_end.set()
    thread.join()
    assert status() == 0
