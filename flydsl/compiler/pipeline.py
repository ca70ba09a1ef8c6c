"""The fluent pass pipeline that the code generators are written with."""

from flydsl.backend.codegen.pipeline import Pipeline

__all__ = ["Pipeline"]
