"""`embedding_bag`, and the gradients of embeddings."""

import pytest
import torch
import torch.nn.functional as F

import flydsl


def compiled(function, **options):
    return torch.compile(function, backend="flydsl", fullgraph=True, options={"fallback": False}, **options)


@pytest.mark.parametrize(
    ("options", "dynamic"),
    [
        ({"mode": "sum", "include_last_offset": True}, True),
        ({"mode": "mean", "padding_idx": 2}, False),
        ({"mode": "max", "padding_idx": 2}, False),
    ],
)
def test_bags_of_any_length_are_trained(options, dynamic, machine):
    def pooled(table, factors, indices, offsets):
        weights = factors if options["mode"] == "sum" else None
        return F.embedding_bag(indices, table, offsets, per_sample_weights=weights, **options)

    with torch.device(machine):
        table, factors = torch.randn(9, 12, requires_grad=True), torch.randn(25, requires_grad=True)
        indices, offsets = torch.randint(9, (25,)), torch.tensor([0, 1, 1, 20, 25])
        indices[0] = 2
    results = []
    for function in (compiled(pooled, dynamic=dynamic), pooled):
        y = function(table, factors, indices, offsets)
        results.append((y, torch.autograd.grad(y, (table, factors), y.detach() + 1, materialize_grads=True)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("index", "start", "message"), [(4, 1, "an index of embedding_bag"), (0, 3, "the offsets")])
def test_a_bad_bag_is_an_error(index, start, message, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with pytest.raises(flydsl.errors.FlyError, match=message):
        compiled(F.embedding_bag)(torch.tensor([1, index]), torch.randn(4, 2), torch.tensor([0, start]))


def test_a_large_table_gets_only_its_touched_rows_summed(monkeypatch, without_kernels):
    monkeypatch.setattr("flydsl.torch.passes.embeddings.LARGE_TABLE", 1)
    table, indices = torch.randn(60, 4).bfloat16().requires_grad_(), torch.tensor([[7, 3, 7, 59], [0, 3, 7, 5]])
    cotangent = torch.randint(9, (2, 4, 4)).bfloat16()
    with flydsl.torch.record() as report:
        found, expected = (
            torch.autograd.grad(f(indices, table, 3), table, cotangent) for f in (compiled(F.embedding), F.embedding)
        )
    torch.testing.assert_close(found, expected)
    values = [value for program in report.programs for node in program.function.nodes for value in node.results]
    assert {str(value.dtype) for value in values if value.shape == table.shape and value.dtype.is_float} == {"bfloat16"}
