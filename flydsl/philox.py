"""The Philox 4x32 generator, over whatever unsigned integers the caller computes with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10


def philox(
    counter: Sequence[Any],
    key: Sequence[Any],
    product: Callable[[Any, int], tuple[Any, Any]],
    rounds: int = ROUNDS,
    word: Callable[[int], Any] = int,
) -> list[Any]:
    """Four words from a counter of four and a key of two. `product` gives the low and high halves of a product.

    `word` makes a constant that adds to a word of the key without widening it.
    """
    for _ in range(rounds):
        (low0, high0), (low1, high1) = product(counter[0], MULTIPLIERS[0]), product(counter[2], MULTIPLIERS[1])
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = (key[0] + word(KEY_STEPS[0]), key[1] + word(KEY_STEPS[1]))
    return list(counter)
