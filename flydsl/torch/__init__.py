"""The `torch.compile` backend. Importing this module registers it under the name "flydsl"."""

from flydsl.runtime import cache
from flydsl.torch import private
from flydsl.torch.compiler import backend
from flydsl.torch.report import Fallback, FallbackError, FallbackWarning, ReplayWarning, Report, record
from flydsl.torch.warm.artifacts import Artifacts

__all__ = ["Fallback", "FallbackError", "FallbackWarning", "ReplayWarning", "Report", "backend", "record"]

cache.mirrors.append(Artifacts())

# An installed package is found through its entry point, and Dynamo then registers the backend itself.
if "flydsl" not in private.list_backends(exclude_tags=()):
    private.register_backend(backend, name="flydsl")
