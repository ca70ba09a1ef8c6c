"""PyTorch's private interfaces."""

import re
from pathlib import Path

import pytest
import torch

import flydsl
from flydsl.torch import private


def test_this_pytorch_has_them_all():
    assert [name for name in private.PLACES if getattr(private, name) is None] == []


def test_one_that_is_gone_is_named(monkeypatch):
    monkeypatch.delitem(vars(private), "aot_autograd", raising=False)
    monkeypatch.delattr("torch._dynamo.backends.common.aot_autograd")
    message = rf"needs torch._dynamo.backends.common.aot_autograd, which PyTorch {re.escape(torch.__version__)} "
    with pytest.raises(flydsl.CompileError, match=message):
        flydsl.torch.backend(torch.fx.symbolic_trace(lambda x: x + 1), [torch.ones(1)])


def test_no_other_module_of_the_backend_imports_one():
    pattern = re.compile(r"(?<![\w.])torch(\.(?!ops\.)\w+)*\.(_[A-Za-z]|experimental)")
    others = set(Path(private.__file__).parent.rglob("*.py")) - {Path(private.__file__)}
    assert len(others) > 30 and [path.name for path in others if pattern.search(path.read_text())] == []
