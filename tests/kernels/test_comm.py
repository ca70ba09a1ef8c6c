import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from flydsl import ArgumentError, KernelFault
from flydsl.backend import simulator
from flydsl.kernels import comm
from flydsl.kernels.comm import collectives
from tests.support.library import close, randint, randn, wide

each_size = pytest.mark.parametrize(("target", "ranks"), [("gfx1100", 2), ("gfx942", 4), ("sm_90", 8)])


def shuffled(seed):
    """Blocks start in random order and in random groups, so some run far ahead of their peers."""
    return simulator.session(seed=seed, count=False)


def summed(x):
    return x.double().sum(0).expand(x.shape)


@each_size
def test_calls_of_changing_kinds_and_sizes(target, ranks):
    group = comm.local_group(ranks, blocks=2)
    for seed, length in enumerate([9001, 9001, 8192 * ranks + 24]):  # the last takes two rounds, from three ranks on
        x, numbers = randn(ranks, length, seed=seed), randint(0, 1000, ranks, 3, 7, seed=seed)
        with shuffled(seed):
            result = group.all_reduce(x)
            assert torch.equal(group.all_gather(numbers), numbers.expand(ranks, *numbers.shape))
        close(result, summed(x))
        assert (result == result[0]).all()


@each_size
def test_all_reduce_with_residual_and_norm(target, ranks):
    group, x, weight = comm.local_group(ranks, blocks=2), randn(ranks, 3, 4104), randn(4104)
    residual = randn(ranks, 3, 4104, seed=1)
    h = summed(x).bfloat16() + residual
    with shuffled(ranks):
        result = group.all_reduce_rms_norm(x, residual, weight)
    assert torch.equal(residual, h)
    close(result, F.rms_norm(h.double(), (4104,), *wide(weight), 1e-6))


@pytest.mark.parametrize("target", ["gfx942"])
def test_the_flags_survive_wrapping(target):
    group, x = comm.local_group(2, 256, blocks=1), randn(2, 8)
    flags = group.buffer.view(torch.int32).view(2, -1)
    flags[:, :2], flags[:, collectives.MAX_RANKS] = 2**31 - 2, 2**30 - 1
    for seed in range(3):
        with shuffled(seed):
            close(group.all_reduce(x * 2**seed), summed(x * 2**seed))


@pytest.mark.parametrize("target", ["gfx942"])
def test_a_rank_waits_for_its_peers(target, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    with simulator.session(resident_blocks=1), pytest.raises(KernelFault, match="deadlock"):
        comm.local_group(2, blocks=1).all_reduce(randn(2, 8))


@pytest.mark.emulated
def test_one_rank_alone(target):
    """The emulator runs blocks in turn, so this is all that it can check."""
    group, x, residual = comm.local_group(1, 256, blocks=1), randn(1, 2, 16), torch.zeros(1, 2, 16).bfloat16()
    assert torch.equal(group.all_reduce(x), x) and torch.equal(group.all_gather(x), x[None])
    close(group.all_reduce_rms_norm(x, residual, x[0, 0]), F.rms_norm(x.double(), (16,), x[0, 0].double(), 1e-6))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90"])
def test_a_captured_call_can_be_replayed(target):
    group, x, graph = comm.local_group(8, device="cuda"), randn(8, 300_000).cuda(), torch.cuda.CUDAGraph()
    group.all_reduce(x)
    with torch.cuda.graph(graph):
        result = group.all_reduce(x)
    for _ in range(20):
        x.normal_()
        graph.replay()
        close(result, summed(x))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90"])
def test_connecting_a_single_process(target):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda", 0))
    try:
        x = randn(5, 1000).cuda()
        assert torch.equal(comm.connect().all_reduce(x), x)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda group: group.all_reduce(randn(2, 129)), "258 bytes are more than the group's capacity of 256"),
        (lambda group: group.all_reduce(randn(3, 8)), "first axis for the 2 local ranks"),
        (lambda group: group.all_gather(randn(8, 2).T), "x: it must be contiguous"),
        (lambda group: group.all_reduce(randint(0, 2, 2, 8)), "x: int32 is not supported"),
        (lambda group: group.all_reduce_rms_norm(randn(2, 4), randn(2, 4), randn(4)), "multiple of 8, not 4"),
        (lambda group: comm.local_group(9), "ranks: expected an integer from 1 to 8, got 9"),
        (lambda group: comm.connect(), "init_process_group first"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(comm.local_group(2, 256))
