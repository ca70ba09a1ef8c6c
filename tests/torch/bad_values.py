"""Calls that eager mode refuses for their values. `python -m tests.torch.bad_values NAME` makes one on a GPU."""

import sys

import torch
import torch.nn.functional as F

import flydsl.graph as fg
import flydsl.torch


def _cached(cache, at):
    return cache.index_copy_(0, at, cache[:2] * 2)


# Each function takes a float tensor of (10, 10) and two indices. Then come good indices, and bad ones.
CASES = {
    "label past the end": (lambda x, i: F.cross_entropy(x[:2], i), [9, -100], [9, 10]),
    "negative label": (lambda x, i: F.cross_entropy(x[:2], i, x[0]), [9, -100], [9, -1]),
    "token past the end": (lambda x, i: F.embedding(i, x), [0, 9], [0, 50]),
    "negative token": (lambda x, i: F.embedding(i, x), [0, 9], [0, -1]),
    "cache past the end": (_cached, [0, 9], [0, 10]),
    "negative index_copy": (_cached, [0, 9], [0, -1]),
    "subscript": (lambda x, i: x[i], [-10, 9], [-11, 9]),
    "index_put": (lambda x, i: x.index_put([i], x[:2]), [-10, 9], [0, 10]),
    "index_fill": (lambda x, i: x.index_fill(1, i, 3), [-10, 9], [0, 10]),
    "take": (lambda x, i: x.take(i), [-100, 99], [0, 100]),
    "gather": (lambda x, i: x.gather(1, i[None]), [0, 9], [0, -1]),
    "index_select": (lambda x, i: x.index_select(1, i), [0, 9], [0, -1]),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2], alpha=2), [0, 9], [0, -1]),
    "scatter": (lambda x, i: x.scatter(1, i[None], x), [0, 9], [0, -1]),
    "scatter_add": (lambda x, i: x.scatter_add(1, i[None], x), [0, 9], [0, -1]),
    "scatter of one for each row": (lambda x, i: x[:2].scatter(1, i[:, None], 1.0), [0, 9], [0, 10]),
    "one_hot": (lambda x, i: F.one_hot(i, 10), [0, 9], [0, 10]),
    "multi_margin_loss": (lambda x, i: F.multi_margin_loss(x[:2], i), [0, 9], [0, -1]),
    "max_unpool": (lambda x, i: F.max_unpool2d(x[:2, :1, None], i[:, None, None], 2), [0, 3], [4, 3]),
    "binary_cross_entropy": (lambda x, i: F.binary_cross_entropy(i / 4, x[0, :2]), [1, 3], [1, 5]),
    "its target": (lambda x, i: F.binary_cross_entropy(x[0, :2], i / 4), [0, 4], [-1, 4]),
    "bernoulli": (lambda x, i: torch.bernoulli(i.float()), [0, 1], [0, 2]),
    "masked_scatter": (lambda x, i: x[0, :2].masked_scatter(i > 0, x[1, :1]), [0, 1], [1, 1]),
    "values under a mask": (lambda x, i: x[0, :2].index_put([i > 0], x[1, :2]), [1, 1], [0, 1]),
}


def _graph(x, i):
    return x[i]


def _product(x, i):
    wide = fg.tile(x[:8, :8], (64, 64)).to(fg.bfloat16).named("wide")
    return wide @ wide.T + x[fg.tile(i, (256,)), :1]


def main(name, mode=None):
    """Prints "good" once the good indices have worked, often enough for a graph to be replayed."""
    if name in CASES:
        function, good, bad = CASES[name]
        compiled = torch.compile(function, backend=flydsl.torch.backend, mode=mode)
    else:
        compiled, good, bad = fg.jit({"graph": _graph, "product": _product}[name]), [0, -10], [0, 10]
    x, indices = torch.rand(10, 10, device="cuda"), torch.tensor(good, device="cuda")
    for _ in range(4):
        compiled(x, indices).cpu()
    print("good", flush=True)
    print("read", compiled(x, indices.copy_(torch.tensor(bad))).cpu())


if __name__ == "__main__":
    main(*sys.argv[1:])
