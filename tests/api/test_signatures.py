import json

import pytest

import flydsl.expr as fx
from tests.api import signatures


def found_breaks():
    return signatures.breaks(json.loads(signatures.SNAPSHOT.read_text()), signatures.current(inherited=True))


def test_no_public_name_is_removed_or_changed():
    assert found_breaks() == [], "if this is meant, run `python -m tests.api.signatures --allow-breaks`"


def test_a_removal_and_a_change_are_noticed_but_not_an_addition(monkeypatch):
    before = set(found_breaks())
    monkeypatch.setattr(fx, "__all__", [*(name for name in fx.__all__ if name != "barrier"), "range"])
    monkeypatch.setattr(fx, "make_view", lambda pointer, layout: None)
    monkeypatch.delattr(fx.Vector, "reshape")
    paths = {line.partition(":")[0] for line in set(found_breaks()) - before}
    assert paths == {"flydsl.expr.barrier", "flydsl.expr.make_view", "flydsl.expr.Vector.reshape"}


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, *, b: 0, lambda a=0, b=1: 0, True),
        (lambda a, /: 0, lambda x: 0, True),
        (lambda *a: 0, lambda *b, **c: 0, True),
        (lambda a, b: 0, lambda b, a: 0, False),
        (lambda a: 0, lambda x: 0, False),
        (lambda a: 0, lambda a, /: 0, False),
        (lambda a: 0, lambda a, b: 0, False),
        (lambda a: 0, lambda a, *, b: 0, False),
        (lambda a, b=1: 0, lambda a, b=2: 0, False),
        (lambda a, b=1: 0, lambda a, b: 0, False),
        (lambda a, b=1: 0, lambda a, *, b=1: 0, False),
        (lambda a, *, b=1: 0, lambda a: 0, False),
        (lambda *a: 0, lambda first=0, *a: 0, False),
        (lambda **a: 0, lambda: 0, False),
    ],
)
def test_what_counts_as_compatible(old, new, compatible):
    assert signatures.is_compatible(signatures.parameters(old), signatures.parameters(new)) is compatible
