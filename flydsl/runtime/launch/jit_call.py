"""Calls a `@flyc.jit` function from Python: finds or makes its trace, and runs it where its arguments are."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from flydsl.backend.codegen import llvm
from flydsl.dsl import compile_hints, forks
from flydsl.errors import ArgumentError, FlyError
from flydsl.graph.tracing.interception import may_be_watched
from flydsl.runtime import environment, placement
from flydsl.runtime.arrays import memory
from flydsl.runtime.arrays.borrowing import borrowed
from flydsl.runtime.guards import Guards, Hint
from flydsl.runtime.launch.arguments import Arguments, Binder, bind_constant, binder_for, constant_key
from flydsl.runtime.launch.launcher import Launcher
from flydsl.runtime.launch.regions import reachable
from flydsl.runtime.tracebacks import hide_own_frames
from flydsl.targets import Target

MAX_SPECIALISATIONS = 1024  # of one function; the oldest makes room


def call(jit_function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    watchfully(_call, jit_function, args, kwargs)


def watchfully(launch: Callable[..., None], *arguments: Any) -> None:
    """PyTorch's tracers must neither look into a launch nor miss it."""
    if may_be_watched():
        from flydsl.torch.native.calls import run_launcher

        run_launcher(launch, *arguments)
    else:
        launch(*arguments)


def _call(jit_function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ambient = compile_hints.current()
    caller = caller_of(with_hints(jit_function, ambient) if ambient else jit_function)
    arguments = caller.bind(caller.in_order(args, kwargs))
    try:
        caller.specialise(arguments).run(arguments)
    except FlyError as error:
        hide_own_frames(error)
        raise


def caller_of(jit_function: Any) -> Caller:
    caller = vars(jit_function).get("_caller")
    if caller is None or caller.jit_function is not jit_function:  # a copy with other hints starts afresh
        caller = jit_function._caller = Caller(jit_function)
    return caller


def with_hints(jit_function: Any, hints: Mapping[str, Any]) -> Any:
    """A copy with more hints. It is kept, so that its traces are too."""
    compile_hints.check(hints)
    merged = {**jit_function.hints, **hints}
    if merged == jit_function.hints:
        return jit_function
    copies, key = caller_of(jit_function).hinted, constant_key(merged)
    if key not in copies:
        hinted = copy.copy(jit_function)
        hinted.hints = merged
        copies[key] = hinted
    return copies[key]


class Specialisation:
    """One trace, for arguments on one device."""

    def __init__(self, launcher: Launcher, target: Target, arguments: Arguments, guards: Guards) -> None:
        self.launcher, self.target, self.guards = launcher, target, guards
        self.compile_only = environment.flag("COMPILE_ONLY")
        self._host: Callable[..., None] | None = None
        self._follows_integers = any("llvm.inttoptr" in kernel.ir.text for kernel in launcher.kernels)
        if self.compile_only:
            launcher.compile()
            return
        self.place = placement.place([array for _, array in arguments.arrays], target)
        if self.place.gpu is not None:
            self._host = launcher.on(self.place.gpu)

    def run(self, arguments: Arguments) -> None:
        if self.compile_only:
            self.launcher.rehearse(arguments.values)
        elif self._host is not None and self.place.gpu is self.place.home and not self.place.borrows:
            self._host(self.place.current_stream(), *arguments.values)
        else:
            with self.ready(arguments) as launch:
                launch()

    @contextlib.contextmanager
    def ready(self, arguments: Arguments, copy_back: bool = True) -> Iterator[Callable[[], None]]:
        """Brings the arrays to where the kernels run, and gives what launches them there."""
        arrays, values = [array for _, array in arguments.arrays], list(arguments.values)
        if self.place.home is not self.place.gpu:
            for array in arrays:
                if array.kind == "pointer":
                    raise ArgumentError(f"{array.name}: the simulator cannot follow a pointer to GPU memory")
        written = {index for index, array in enumerate(arrays) if array.writable and copy_back}
        stream, loans = self.place.current_stream(), arrays if self.place.borrows else []
        changed = [array.owner.producer for array in loans if array.kind == "dlpack" and array.writable]
        with (
            borrowed(self.place.gpu, [stream, *filter(None, arguments.streams)], [x.owner for x in loans], changed),
            memory.staged(self.place, arrays, written) as moved,
        ):
            for (position, _), array in zip(arguments.arrays, moved, strict=True):
                values[position] = array.address
            host = self._host
            if host is None:
                sanitize = environment.flag("FLYDSL_SANITIZE", default=True)
                host = self.launcher.simulated(reachable(moved, values if self._follows_integers else ()), sanitize)
            yield functools.partial(host, stream, *values)


class Caller:
    """The specialisations of one jit function."""

    def __init__(self, jit_function: Any) -> None:
        self.jit_function = jit_function
        self._signature: inspect.Signature = jit_function.signature
        parameters = list(self._signature.parameters.values())
        parameters = [parameter for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        self._names = [parameter.name for parameter in parameters]
        self._binders = [binder_for(jit_function.annotations.get(name)) for name in self._names]
        if self._names[:1] in (["self"], ["cls"]):
            self._binders[0] = bind_constant
        self._star = next((at for at, item in enumerate(parameters) if item.kind is item.VAR_POSITIONAL), None)
        self._all_positional = all(item.kind <= item.POSITIONAL_OR_KEYWORD for item in parameters)
        self._defaults = tuple(item.default for item in parameters if item.default is not item.empty)
        self.hinted: dict[Hashable, Any] = {}
        self._guards, self._hint = Guards(), Hint()
        self._specialisations: dict[Hashable, Specialisation] = {}
        self._tracing = forks.new_lock()

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any], by_position: bool = False) -> Sequence[Any]:
        """A value for each parameter, with `*args` in its place. `by_position` covers keyword-only ones too."""
        missing = len(self._names) - len(args)
        if by_position and not missing and self._star is None:
            return args
        if not kwargs and self._all_positional and 0 <= missing <= len(self._defaults):
            return args + self._defaults[len(self._defaults) - missing :]
        try:
            bound = self._signature.bind(*args, **kwargs)
            if unknown := kwargs.keys() - self._names:
                raise TypeError(f"called from Python, it needs a parameter named {min(unknown)}")
        except TypeError as error:
            raise ArgumentError(f"{self.jit_function.__name__}({', '.join(self._names)}): {error}") from None
        bound.apply_defaults()
        return (*bound.args, *bound.kwargs.values())

    def parameters(self, count: int) -> tuple[list[str], list[Binder]]:
        """The name and the binder of each of `count` values."""
        names, binders, at = self._names, self._binders, self._star
        if at is None:
            return names, binders
        extra = count - len(names) + 1
        starred = [f"{names[at]}[{index}]" for index in range(extra)]
        return [*names[:at], *starred, *names[at + 1 :]], [*binders[:at], *[binders[at]] * extra, *binders[at + 1 :]]

    def bind(self, values: Sequence[Any]) -> Arguments:
        arguments = Arguments()
        for name, binder, value in zip(*self.parameters(len(values)), values, strict=True):
            binder(arguments, name, value)
        return arguments

    def key_of(self, arguments: Arguments) -> Hashable:
        homes = [(array.gpu, array.kind) for _, array in arguments.arrays]
        hints = self.jit_function.hints
        return environment.snapshot(), *arguments.key, *homes, constant_key(hints) if hints else None

    def specialise(self, arguments: Arguments) -> Specialisation:
        key = self.key_of(arguments)
        found = self._specialisations.get(key)
        if found is not None and self._guards.hold() and found.guards.hold():
            return found
        with self._tracing:
            if not self._guards.hold():
                self._specialisations = {}
            found = self._specialisations.get(key)
            if found is None or not found.guards.hold():
                found = self._trace(arguments)
                if len(self._specialisations) >= MAX_SPECIALISATIONS:
                    del self._specialisations[next(iter(self._specialisations))]
                self._specialisations[key] = found
            return found

    def _trace(self, arguments: Arguments) -> Specialisation:
        from flydsl.dsl.launcher import trace

        target = placement.choose_target([array for _, array in arguments.arrays])
        if environment.flag("COMPILE_ONLY") or placement.matching_gpu(target):
            llvm.warm_up()
        try:
            launcher = Launcher.from_ir(trace(self.jit_function, arguments.specs, target))
        finally:
            self._guards = Guards(self.jit_function.function)
        constants = list(arguments.constants)
        if self._names[:1] == ["self"] and constants[0] is not None:  # so that only what the method reads is watched
            constants[0] = types.MethodType(self.jit_function.function, constants[0])
        guards = Guards(*constants, beyond=self._guards)
        self._hint.after_trace(self.jit_function.__name__, self._guards.doubt or guards.doubt)
        return Specialisation(launcher, target, arguments, guards)
