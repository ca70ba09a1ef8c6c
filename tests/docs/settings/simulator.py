from unittest import mock

import numpy as np

import flydsl.graph as fg
from flydsl.isa import table
from flydsl.isa.meaning import GLOBAL, Effect, Lanewise
from flydsl.isa.table import NVIDIA, intrinsic, ptx


def softmax(x, out):
    fg.jit(lambda x: fg.softmax(x))(x, out=out)


x, out = np.random.default_rng(0).standard_normal((2, 4, 8192), np.float32)
# block: from flydsl.backend import simulator
assert run.total.shared_requests
np.testing.assert_allclose(out.sum(-1), 1, rtol=1e-5)

with mock.patch.object(table, "define") as define:  # the table stays as it is
    # block: intrinsic("mul_high"
    assert [call.args[0].name for call in define.call_args_list] == ["mul_high", "load_evict"]
