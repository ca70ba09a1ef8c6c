"""The quick part of the sweep over PyTorch's operator samples. `tests/torch/op_sweep.py` runs all of it."""

import pytest

pytest.importorskip("expecttest")

AS_KERNELS = """
    addmm bucketize cummax diagonal_scatter index_put logcumsumexp nextafter nn.functional.avg_pool2d scatter_add
"""
AS_GRAPHS = """
    addmv angle cdist cumprod index_reduce.mean ldexp native_batch_norm nn.functional.embedding put round.decimals_3
    round.decimals_neg_3 scatter_reduce.amax searchsorted topk digamma frexp median polar
"""


def outcomes(name, limit):
    from tests.torch import op_sweep  # only here, since op_db takes seconds to import

    records = [op_sweep.check(name, dtype, limit) for dtype in op_sweep.dtypes_of(op_sweep.OPERATORS[name])]
    return {(record["outcome"], record["detail"], record["kernels"]) for record in records}


@pytest.mark.parametrize("name", AS_KERNELS.split())
def test_as_kernels(name):
    assert outcomes(name, 2) == {("pass", "", True)}


@pytest.mark.parametrize("name", AS_GRAPHS.split())
def test_as_graphs(name, without_kernels):
    assert outcomes(name, 2) == {("pass", "", True)}


def test_a_narrow_dtype_argument_is_widened_for_the_reference(without_kernels):
    from tests.torch import op_sweep

    linspace = op_sweep.OPERATORS["linspace"]
    sample = next(s for s in op_sweep.samples_of(linspace, "bfloat16") if (s.input, *s.args) == (-2, 1, 50))
    assert op_sweep.check_sample(linspace, sample)[0] == "pass"


def test_the_sweep_notices_a_wrong_lowering(without_kernels, monkeypatch):
    from flydsl.torch.aten import LOWERINGS

    monkeypatch.setitem(LOWERINGS, "aten.sin", LOWERINGS["aten.tanh"])
    assert {outcome for outcome, *_ in outcomes("sin", 1)} == {"wrong"}
