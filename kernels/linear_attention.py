"""Attention with a matrix for its state, in chunks of tokens: linear attention and the gated delta rule.

Both are loops in a graph. `q` and `k` are (batch, heads, tokens, keys), `v` is (batch, heads, tokens, values), and a
state is float32 of (batch, heads, keys, values). Gates have one number for each token of each head.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flydsl.graph as fg
from flydsl.graph import Tensor
from flydsl.kernels._checks import FLOATS, count, expect, optional


@fg.jit
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    chunk: int = 64,
) -> Any:
    """For each token, `state = exp(log_decay) * state + outer(k, v)`, and the result is `scale * q @ state`.

    `scale` is 1 / sqrt(keys) by default. With `return_state`, the last state is a second result.
    """
    gates = {} if log_decay is None else {"log_decay": log_decay}
    _check(q, k, v, gates, initial_state, chunk)

    def step(state: Tensor, x: list[Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v, *gate = x
        return _advance(state, q, k, v.mT, _Decay(*gate) if gate else None, scale)

    return _over_chunks(step, [_chunks(x, chunk) for x in (q, k, v, *gates.values())], v, initial_state, return_state)


@fg.jit
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    chunk: int = 64,
) -> Any:
    """For each token, `state *= exp(log_decay)`, then `state += outer(k, beta * (v - k @ state))`.

    The result is `scale * q @ state`, and the other arguments are those of `linear_attention`. Keys should have a
    length of at most 1, or the state grows without bound.
    """
    _check(q, k, v, {"log_decay": log_decay, "beta": beta}, initial_state, chunk)
    queries, keys, values, gates, betas = (_chunks(x, chunk) for x in (q, k, v, log_decay, beta))

    def solve(_: None, x: tuple[Tensor, ...]) -> tuple[None, Tensor]:
        """The matrix that turns a chunk's errors against the state before it into what its tokens write."""
        k, gate, beta = x
        beta = beta.to(fg.float32)
        overlaps = fg.tril(_dot(k, k.mT) * _Decay(gate).between * beta[..., :, None], -1)
        return None, (_inverse_of_one_plus(overlaps.to(k.dtype)) * beta[..., None, :]).to(k.dtype)

    def step(state: Tensor, x: list[Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v, gate, solver = x
        decay = _Decay(gate)
        errors = v.mT - _dot(state.to(k.dtype), k.mT) * decay.since_start
        return _advance(state, q, k, _dot(errors.to(k.dtype), solver.mT), decay, scale)

    _, solvers = fg.loop(solve, None, (keys, gates, betas), axis=2)
    return _over_chunks(step, [queries, keys, values, gates, solvers.named("solvers")], v, initial_state, return_state)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return fg.matmul(a, b, out_dtype=fg.float32)


class _Decay:
    """What is left of a state after parts of one chunk. No exponent is positive, if no gate is."""

    def __init__(self, gate: Tensor) -> None:
        total = fg.cumulative_sum(gate.to(fg.float32), axis=-1)[..., None, :]
        self.since_start, self.until_end, self.whole = (
            fg.exp(total),
            fg.exp(total[..., -1:] - total),
            fg.exp(total[..., -1:]),
        )
        self.between = fg.exp(fg.tril(total.mT - total))


def _advance(
    state: Tensor, q: Tensor, k: Tensor, written: Tensor, decay: _Decay | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The next state and a chunk's results. `state` and `written` have the values first.

    A wave then holds whole rows of every product, so that each feeds the next from its registers.
    """
    scores, earlier = _dot(q, k.mT), _dot(state.to(q.dtype), q.mT)
    if decay:
        scores, earlier, state = scores * decay.between, earlier * decay.since_start, state * decay.whole
    results = earlier + _dot(written.to(q.dtype), fg.tril(scores).to(q.dtype).mT)
    state = state + _dot((written * decay.until_end if decay else written).to(k.dtype), k)
    return state, (results * (q.shape[-1] ** -0.5 if scale is None else scale)).to(q.dtype).mT


def _doubling_inverse(lower: Tensor) -> Tensor:
    """Inverts the blocks on the diagonal, of sizes 2, 4, 8 and so on. Unlike a power series, this is stable."""
    size, dtype = lower.shape[-1], lower.dtype
    row, column = (fg.iota((size, size), axis, dtype=fg.int32) for axis in (0, 1))
    inverse, block = fg.where(row == column, 1, fg.where(row // 2 == column // 2, -lower, 0)), 2
    while block < size:
        joins = (row // (2 * block) == column // (2 * block)) & (row // block > column // block)
        corners = fg.where(joins, _dot(inverse, lower), 0).to(dtype)
        inverse, block = (inverse - _dot(corners, inverse)).to(dtype), 2 * block
    return inverse


# Of the identity plus a strictly lower triangle.
_inverse_of_one_plus = fg.custom_vjp(_doubling_inverse, lambda _, inverse, g: -(inverse.mT @ g @ inverse.mT))


def _chunks(x: Tensor, chunk: int) -> Tensor:
    """Tokens of zeros fill the last chunk, and leave the state as it is."""
    steps = (x.shape[2] + chunk - 1) // chunk
    padded = fg.pad(x, [(0, steps * chunk - x.shape[2] if axis == 2 else 0) for axis in range(x.ndim)])
    return fg.reshape(padded, (*x.shape[:2], steps, chunk, *x.shape[3:]))


def _over_chunks(
    step: Callable[..., Any], chunks: list[Tensor], v: Tensor, initial_state: Tensor | None, return_state: bool
) -> Any:
    (batch, heads, tokens, values), keys = v.shape, chunks[0].shape[-1]
    first = fg.zeros((batch, heads, keys, values), dtype=fg.float32) if initial_state is None else initial_state
    state, results = fg.loop(step, first.to(fg.float32).mT, chunks, axis=2)
    results = fg.reshape(results.named("chunks"), (batch, heads, results.shape[2] * results.shape[3], values))[
        :, :, :tokens
    ]
    return (results, state.mT) if return_state else results


def _check(q: Tensor, k: Tensor, v: Tensor, gates: dict[str, Tensor], state: Tensor | None, chunk: int) -> None:
    count("chunk", chunk)
    expect("q", q, FLOATS, "batch", "heads", "tokens", "keys")
    expect("k", k, (q.dtype,), *q.shape)
    expect("v", v, (q.dtype,), *q.shape[:3], "values")
    for name, gate in gates.items():
        expect(name, gate, FLOATS, *q.shape[:3])
    optional("initial_state", state, FLOATS, *q.shape[:2], q.shape[3], v.shape[3])
