"""The environment variables. They are read when they are needed, so a change takes effect at the next call."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from pathlib import Path

from flydsl.errors import ArgumentError, TargetError
from flydsl.targets import Target, get_target, target_of_chip

_PER_CALL = ("ARCH", "FLYDSL_GPU_ARCH", "HSA_OVERRIDE_GFX_VERSION", "FLYDSL_DEVICE", "COMPILE_ONLY", "FLYDSL_SANITIZE")
_ENCODED = tuple(os.fsencode(name) for name in _PER_CALL)


pinned_target: ContextVar[Target | None] = ContextVar("pinned_target", default=None)  # overrides the variables


def snapshot() -> Hashable:
    """The variables that decide where and how a call runs, as a cache key."""
    raw = getattr(os.environ, "_data", None)
    if raw is not None and os.supports_bytes_environ:  # twenty times faster than os.environ.get of a missing name
        get, (a, b, c, d, e, f) = raw.get, _ENCODED  # and this twice as fast as `map`
        return pinned_target.get(), get(a), get(b), get(c), get(d), get(e), get(f)
    return (pinned_target.get(), *map(os.environ.get, _PER_CALL))


def watch() -> Callable[[], bool]:
    """A test that `snapshot` would give what it gives now. It is quickest if none of the variables is set."""
    before, raw, pinned = snapshot(), getattr(os.environ, "_data", None), pinned_target.get
    if raw is None or not os.supports_bytes_environ or before != (None,) * (1 + len(_PER_CALL)):
        return lambda: snapshot() == before
    lacks = raw.keys().isdisjoint
    return lambda: lacks(_ENCODED) and pinned() is None


def flag(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if not value:
        return default
    if value not in ("0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ArgumentError(f"{name}: {value!r} is neither 0 nor 1")
    return value in ("1", "true", "yes", "on")


def folder(name: str, default: str) -> Path:
    return Path(os.path.expanduser(os.environ.get(name) or default))


def requested_target() -> Target | None:
    if pinned := pinned_target.get():
        return pinned
    arch = os.environ.get("ARCH", "").lower()
    if arch.startswith(("gfx", "sm_")):  # build tools use ARCH for the CPU
        return get_target(arch.split(":")[0], "ARCH")
    if arch := os.environ.get("FLYDSL_GPU_ARCH", "").lower():
        return get_target(arch.split(":")[0], "FLYDSL_GPU_ARCH")
    return None


def hsa_override() -> Target | None:
    """The variable belongs to ROCm, so it may well name a chip that flydsl has no code for."""
    version = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "").lower()
    return target_of_chip(_gfx_name(version)) if version else None


def _gfx_name(version: str) -> str:
    if version.startswith("gfx"):
        return version
    parts = version.split(".")
    if len(parts) != 3 or not all(part.isdecimal() for part in parts):
        raise TargetError(f"HSA_OVERRIDE_GFX_VERSION: {version!r} is not a version such as 9.4.2")
    return f"gfx{int(parts[0])}{int(parts[1]):x}{int(parts[2]):x}"


def simulator_forced() -> bool:
    device = os.environ.get("FLYDSL_DEVICE", "").lower()
    if device not in ("", "auto", "simulator"):
        raise ArgumentError(f"FLYDSL_DEVICE: {device!r} is neither 'auto' nor 'simulator'")
    return device == "simulator"
