"""Phrases that the families' reasons share."""

from __future__ import annotations

from flydsl.targets import Target


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def grid_of(blocks: int, target: Target) -> str:
    return f"{counted(blocks, 'block')} for {target.units} compute units"
