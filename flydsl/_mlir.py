"""Raw MLIR: `ir`, `dialects` and `extras`, as in MLIR's Python bindings. Their values mix with those of `fx`."""

from flydsl.compat.raw.modules import install

__path__ = install()
