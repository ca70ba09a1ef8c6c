"""The program that `workers.py` starts. It runs each pickled job on stdin, and writes a byte when it wants more."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import pickle
import sys

from flydsl.backend.codegen import llvm

_IMPORTS = ("mlir.ir", "flydsl.expr", "flydsl.compiler", "flydsl.blocks.matmul", "flydsl.runtime.program.steps")


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # whatever a job prints must not reach the replies
    gc.set_threshold(50_000, 20, 20)  # tracing makes many objects and few cycles
    llvm.warm_up()
    for name in _IMPORTS:
        importlib.import_module(name)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while os.write(replies, b"."):
            job, settings = pickle.load(sys.stdin.buffer)
            for name in [name for name in os.environ if name.startswith("FLYDSL_")]:
                del os.environ[name]
            os.environ.update(settings)
            with contextlib.suppress(Exception):  # the parent meets the same error, and reports it
                job()


if __name__ == "__main__":
    main()
