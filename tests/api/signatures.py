"""The snapshot of public signatures. `python -m tests.api.signatures` records names that are new.

It refuses to record a removal or an incompatible change unless it is given `--allow-breaks`.
"""

import argparse
import enum
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("signatures.json")

# Every name in the `__all__` of these is public, or without one, what they define. "x.*" is every module below x.
MODULES = (
    "flydsl",
    "flydsl.autotune",
    "flydsl.expr",
    "flydsl.expr.*",
    "flydsl.compiler",
    "flydsl.compiler.*",
    "flydsl.runtime.device",
    "flydsl.graph",
    "flydsl.schedule",
    "flydsl.blocks",
    "flydsl.blocks.matmul",
    "flydsl.torch",
    *(f"flydsl.kernels.{name}" for name in ("attention", "comm", "common", "conv", "gemm", "mma", "moe", "norm")),
    "flydsl.kernels.linear_attention",
)

# Types that public calls return, which no module above names. They are recorded by name, and so are free to move.
RETURNED = (
    "flydsl.dsl.kernel:PendingLaunch",
    "flydsl.dsl.launcher:JitFunction",
    "flydsl.runtime.launch.adapters:TensorArgument",
    "flydsl.runtime.launch.adapters:PointerArgument",
    "flydsl.runtime.program.program:Program",
    "flydsl.runtime.tuning.autotuner:Autotuner",
)

_KINDS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def _default(value):
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    text = getattr(value, "__name__", None) or repr(value)
    return f"<{type(value).__name__}>" if " at 0x" in text else text


def parameters(function):
    """As in a `def`, without annotations. `*` alone starts the keyword-only ones, and `/` ends the positional-only."""
    texts, previous = [], None
    for parameter in inspect.signature(function).parameters.values():
        kind = parameter.kind
        if previous is parameter.POSITIONAL_ONLY and kind is not previous:
            texts.append("/")
        if kind is parameter.KEYWORD_ONLY and previous not in (kind, parameter.VAR_POSITIONAL):
            texts.append("*")
        default = "" if parameter.default is parameter.empty else f"={_default(parameter.default)}"
        texts.append(_KINDS.get(kind, "") + parameter.name + default)
        previous = kind
    return [*texts, "/"] if previous is inspect.Parameter.POSITIONAL_ONLY else texts


def _describe(value):
    """A list of parameters for what can be called, and else a word."""
    if isinstance(value, enum.Enum):
        return f"member {value.value!r}"
    if isinstance(value, enum.EnumMeta) or not callable(value):
        return "value"
    try:
        return parameters(value)
    except ValueError:  # written in C
        return "value"


def _members(cls, seen):
    """What the class and its bases in this package define. Each is listed under the first class that has it."""
    for base in cls.__mro__:
        if base in seen or not base.__module__.startswith("flydsl"):
            continue
        seen.add(base)
        names = {*vars(base), *vars(base).get("__annotations__", ()), *getattr(base, "__members__", ())}
        for name in names:
            is_operator = name.startswith("__") and inspect.isfunction(vars(base).get(name))
            if is_operator and name not in ("__init__", "__new__", "__post_init__") and "fly" not in name:
                yield name, parameters(getattr(cls, name)) if name == "__call__" else "value"
            elif not name.startswith("_"):
                yield name, _describe(getattr(cls, name, None))


def _module_names():
    for name in MODULES:
        if name.endswith(".*"):
            found = pkgutil.walk_packages(importlib.import_module(name[:-2]).__path__, name[:-1])
            yield from (module.name for module in found)
        else:
            yield name


def public_values():
    for module in map(importlib.import_module, _module_names()):
        for name in getattr(module, "__all__", None) or _defined_in(module):
            yield f"{module.__name__}.{name}", getattr(module, name)
    for name in RETURNED:
        yield name.partition(":")[2], pkgutil.resolve_name(name)


def _defined_in(module):
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return [name for name in own if not name.startswith("_")]


def current(*, inherited=False):
    """Each public path with its description. `inherited` lists a member under every class that has it."""
    entries, seen = {}, set()
    for path, value in public_values():
        entries[path] = _describe(value) if "." in path else "value"
        if isinstance(value, type):
            entries |= {f"{path}.{name}": text for name, text in _members(value, set() if inherited else seen)}
    return entries


def _parsed(texts):
    """The positional parameters in order, those that have a keyword, each one's default, and the stars."""
    positional, keywords, defaults, stars = [], set(), {}, set()
    for text in texts:
        if text == "/":
            keywords.clear()
        elif text.startswith("*"):
            stars.add("**" if text.startswith("**") else "*" if text != "*" else "bare")
        else:
            name, _, defaults[text.partition("=")[0]] = text.partition("=")
            keywords.add(name)
            positional += [] if stars else [name]
    return positional, keywords - {"self"}, defaults, stars - {"bare"}


def is_compatible(old, new):
    """Whether every use that `old` allowed still works and means the same."""
    if isinstance(old, str) or isinstance(new, str):
        return old in (new, "value")
    (positional, keywords, defaults, stars), (places, named, now, more) = _parsed(old), _parsed(new)
    if len(places) < len(positional) or ("*" in stars and len(places) > len(positional)) or not stars <= more:
        return False
    renamed = {name: name for name in keywords} | dict(zip(positional, places, strict=False))
    if any(renamed[name] != name or name not in named for name in keywords):
        return False
    kept = all(default in ("", now[renamed[name]]) for name, default in defaults.items())
    return kept and all(default or name in renamed.values() for name, default in now.items())


def breaks(recorded, now):
    return [
        f"{path}: {f'was {old}, is {now[path]}' if path in now else 'removed'}"
        for path, old in recorded.items()
        if path not in now or not is_compatible(old, now[path])
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow-breaks", action="store_true")
    allowed = parser.parse_args().allow_breaks
    if not allowed and (found := breaks(json.loads(SNAPSHOT.read_text()), current(inherited=True))):
        sys.exit("\n".join([*found, "Undo these, or pass --allow-breaks."]))
    lines = [f"{json.dumps(path)}: {json.dumps(entry)}" for path, entry in sorted(current().items())]
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
