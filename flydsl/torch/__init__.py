"""The `torch.compile` backend. Importing this module registers it under the name "flydsl"."""

import torch._dynamo

from flydsl.torch.compiler import backend
from flydsl.torch.report import Fallback, FallbackError, FallbackWarning, ReplayWarning, Report, record

__all__ = ["Fallback", "FallbackError", "FallbackWarning", "ReplayWarning", "Report", "backend", "record"]

# An installed package is found through its entry point, and Dynamo then registers the backend itself.
if "flydsl" not in torch._dynamo.list_backends(exclude_tags=()):
    torch._dynamo.register_backend(backend, name="flydsl")
