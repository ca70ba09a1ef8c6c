"""Tells the user why a function that is called in a loop is slow."""

from __future__ import annotations

import logging

TRACES_BEFORE_A_HINT = 20


class Hint:
    """Of one function. It is given once."""

    def __init__(self) -> None:
        self._doubted = 0

    def after_trace(self, name: str, doubt: str | None) -> None:
        self._doubted += doubt is not None
        if doubt is not None and self._doubted == TRACES_BEFORE_A_HINT:
            message = "%s is traced again at every call, because it uses %s; read that outside, and pass the value in"
            logging.getLogger("flydsl").warning(message, name, doubt)
