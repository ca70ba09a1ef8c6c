"""Explains and compiles graphs, runs MLIR passes, and reports on the machine and the cache."""

from __future__ import annotations

import argparse
import ast
import os
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flydsl
from flydsl.errors import ArgumentError, FlyError
from flydsl.files import write_atomically
from flydsl.targets import TARGETS

_FORMS = ("program", "source", "schedule", "svg", "ir", "assembly", "binary")


def _value(text: str) -> Any:
    """`float32[8,64]` is an array's spec, and anything else a Python literal."""
    import flydsl.graph as fg
    from flydsl.dtypes import as_dtype

    if array := re.fullmatch(r"(\w+)\[([\d, ]*)\]", text, re.ASCII):
        return fg.spec(tuple(map(int, re.findall(r"\d+", array[2]))), as_dtype(array[1], text))
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise ArgumentError(f"{text!r} is neither an array such as float32[8,64] nor a Python literal") from None


def _program(options: argparse.Namespace) -> Any:
    import flydsl.graph as fg
    from flydsl.runtime.program.executable import Executable
    from flydsl.schedule import load as load_schedule

    file, _, name = options.function.rpartition(":")
    if not file or os.path.isfile(options.function):
        if options.function.endswith(".py"):
            raise ArgumentError(f"name a function too, as in {options.function}:softmax")
        if options.arguments or options.schedule:
            raise ArgumentError(f"{options.function} is a saved program, so it takes no arguments or schedule")
        return flydsl.load(options.function, target=options.target)
    if not os.path.isfile(file):
        raise ArgumentError(f"there is no file {file}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(file)))  # as `python FILE` has it
    scope = runpy.run_path(file, run_name=Path(file).stem)
    if options.schedule and not options.schedule.isidentifier():
        scope[options.schedule] = load_schedule(options.schedule)
    for wanted in filter(None, (name, options.schedule)):
        if not callable(scope.get(wanted)):
            raise ArgumentError(f"{file} defines no function {wanted!r}")
    function = scope[name]
    if isinstance(function, Executable):
        if options.arguments or options.schedule or options.target not in (None, function.target.name):
            raise ArgumentError(f"{name} is already compiled, for {function.target}, so it takes no further choices")
        return function
    args, kwargs = [], {}
    for text in options.arguments:
        if keyword := re.fullmatch(r"(\w+)=(.*)", text):
            kwargs[keyword[1]] = _value(keyword[2])
        else:
            args.append(_value(text))
    traced = function if hasattr(function, "compile") else fg.jit(function)
    return traced.compile(*args, target=options.target, schedule=scope.get(options.schedule), **kwargs)


def _emit(data: bytes, output: str | None) -> None:
    if output is None:
        sys.stdout.write(data.decode())
    else:
        write_atomically(Path(output).resolve(), data)


def _explain(options: argparse.Namespace) -> None:
    print(_program(options).explain())


def _compile(options: argparse.Namespace) -> None:
    form = options.emit or ("program" if options.output else "assembly")
    if options.output is None and form in ("program", "binary"):
        raise ArgumentError(f"--emit {form} needs -o FILE")
    source_file = options.function.rpartition(":")[0]
    if source_file and options.output and Path(options.output).resolve() == Path(source_file).resolve():
        raise ArgumentError(f"-o {options.output} would overwrite the file that is being compiled")
    program = _program(options)
    if form == "program":
        program.save(options.output)
        return
    if form == "source":
        _emit(program.source().encode(), options.output)
        return
    if form in ("schedule", "svg"):
        if not hasattr(program, "svg"):
            raise ArgumentError(f"--emit {form} needs the graph, which a saved program does not hold")
        as_json = (options.output or "").endswith(".json")
        text = program.svg() if form == "svg" else program.schedule.to_json() if as_json else str(program.schedule)
        _emit(text.encode(), options.output)
        return
    kernels = program.kernels
    if options.kernel is not None:
        if not 0 <= options.kernel < len(kernels):
            raise ArgumentError(f"--kernel {options.kernel}: the program has {len(kernels)}, numbered from 0")
        kernels = [kernels[options.kernel]]
    if form == "binary" and len(kernels) != 1:
        raise ArgumentError(f"the program has {len(kernels)} kernels; choose one with --kernel")
    data = kernels[0].binary if form == "binary" else "\n".join(getattr(item, form) for item in kernels).encode()
    _emit(data, options.output)


def _opt(options: argparse.Namespace) -> None:
    from flydsl.backend.codegen.pipeline import Pipeline

    text = sys.stdin.read() if options.file == "-" else Path(options.file).read_text(errors="replace")
    whole = [re.fullmatch(r"builtin\.module\((.*)\)", passes.strip(), re.DOTALL) for passes in options.passes]
    pipeline = Pipeline(
        tuple(inner[1] if inner else passes for inner, passes in zip(whole, options.passes, strict=True))
    )
    _emit(pipeline.run(text).encode(), options.output)


def _doctor(options: argparse.Namespace) -> None:
    from flydsl.doctor.report import examine

    failures = examine(Path(options.output).resolve(), options.time)
    print(f"The report is in {options.output}")
    if failures:
        raise FlyError("not everything works; see the lines marked FAILS")


def _cache(options: argparse.Namespace) -> None:
    from flydsl.runtime import cache

    entries = cache.entries()
    size = sum(path.stat().st_size for path in entries)
    if options.action == "clear":
        for path in entries:
            path.unlink(missing_ok=True)
    print(f"{cache.folder()}: {'removed ' if options.action == 'clear' else ''}{len(entries)} entries, {size:,} B")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="flydsl", description=__doc__)
    parser.add_argument("--version", action="version", version=flydsl.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, summary: str) -> argparse.ArgumentParser:
        child = commands.add_parser(name, help=summary, description=summary)
        child.set_defaults(run=action)
        return child

    explain = command("explain", _explain, "print a program's kernels, plans and resources")
    compile_ = command("compile", _compile, "save a program, or print one of its forms")
    for child in (explain, compile_):
        child.add_argument("function", metavar="FILE:FUNCTION", help="a graph function or a program; or a saved file")
        child.add_argument("arguments", nargs="*", metavar="ARGUMENT", help="float32[8,64], 1e-6, or NAME= either")
        child.add_argument("--target", help=f"{', '.join(TARGETS)}, or another chip of their families")
        child.add_argument("--schedule", metavar="NAME", help="a schedule function of the same file, or a JSON file")
    compile_.add_argument("--emit", choices=_FORMS, help="default: program with -o, else assembly")
    compile_.add_argument("--kernel", type=int, metavar="N", help="only this kernel's ir, assembly or binary")
    opt = command("opt", _opt, "run passes on an MLIR file")
    opt.add_argument("file", help="- for standard input")
    opt.add_argument("passes", nargs="*", metavar="PASS", help="as MLIR spells them: cse, 'gpu.module(canonicalize)'")
    for child in (compile_, opt):
        child.add_argument("-o", "--output", metavar="FILE")
    doctor = command("doctor", _doctor, "list versions and GPUs, check every target and plan, and write a report")
    doctor.add_argument("--time", action="store_true", help="also time each plan beside PyTorch")
    doctor.add_argument("-o", "--output", metavar="FILE", default="flydsl-doctor.txt", help="default: %(default)s")
    cache = command("cache", _cache, "show or clear the disk cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except BrokenPipeError:  # whoever was reading has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (FlyError, OSError) as error:
        launcher = isinstance(error, FlyError) and error.location and error.location.file == sys.argv[0]
        print(f"flydsl: {getattr(error, 'message', '') if launcher else error}", file=sys.stderr)
        return 1
    return 0
