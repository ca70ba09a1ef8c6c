"""Distributions, against their own probabilities."""

import math

import pytest
import torch

import flydsl

COUNT = 20_000


def compiled(function):
    return torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False})


def assert_frequencies(counts, probabilities):
    total = counts.sum()
    assert ((counts - total * probabilities).abs() <= 4.5 * (total * probabilities).sqrt()).all()


@pytest.mark.parametrize(
    ("draw", "below"),
    [
        (lambda x: x.exponential_(2), lambda t: 1 - math.exp(-2 * t)),
        (lambda x: x.geometric_(0.3), lambda t: 1 - 0.7 ** math.floor(t)),
        (lambda x: x.cauchy_(1, 2), lambda t: math.atan((t - 1) / 2) / math.pi + 0.5),
        (lambda x: x.log_normal_(0.5, 1.5), lambda t: math.erfc((0.5 - math.log(t)) / 1.5 / 2**0.5) / 2),
    ],
)
def test_elements_follow_their_distribution(draw, below, without_kernels):
    edges, numbers = [0.1, 0.5, 1, 2, 3], compiled(lambda x: draw(x.clone()))(torch.zeros(COUNT))
    counts = torch.bucketize(numbers, torch.tensor(edges)).bincount(minlength=6)
    assert_frequencies(counts, torch.tensor([0, *map(below, edges), 1]).diff())


def test_multinomial_draws_by_weight(without_kernels):
    weights = torch.tensor([0, 2, 0, 1, 5, 0.0])
    function = compiled(lambda w: (w.multinomial(1), w.multinomial(2), w[:10].multinomial(200, replacement=True)))
    one, two, many = function(weights.expand(2000, 6))
    for drawn in (one, two[:, 0], many):
        assert_frequencies(drawn.flatten().bincount(minlength=6), weights / 8)
    assert_frequencies(two[two[:, 0] == 4, 1].bincount(minlength=6), weights * (weights < 5) / 3)


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, math.nan], [1, math.inf]])
def test_multinomial_refuses_bad_weights(weights, without_kernels):
    with pytest.raises(flydsl.errors.FlyError, match="multinomial needs"):
        compiled(lambda w: w.multinomial(1))(torch.tensor([[1.0, 1.0], weights]))
