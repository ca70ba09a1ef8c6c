"""A small model and its training loop. As a program it is one of two processes: `trainee RANK FILE`."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import flydsl.torch

STEPS = 20


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Embedding(11, 16), torch.nn.LayerNorm(24)
        self.up, self.down = torch.nn.Linear(16, 24), torch.nn.Linear(24, 11)

    def forward(self, tokens):
        return self.down(self.norm(F.gelu(self.up(self.embed(tokens)))))


def make_model():
    torch.manual_seed(0)
    return Model()


def batches(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(STEPS):
        tokens = torch.randint(11, (4, 6), generator=generator).to(device)
        yield tokens, (3 * tokens + 1) % 11


def losses(forward, step, model, data):
    found = []
    for tokens, labels in data:
        model.zero_grad()
        loss = F.cross_entropy(forward(tokens).flatten(0, 1), labels.flatten())
        loss.backward()
        step()
        found.append(loss.item())
    return found


def compiled(function):
    return torch.compile(function, backend="flydsl", options={"fallback": False})


def check_training(rank):
    # Buckets this small make Dynamo split the graph, to overlap the all-reduce with the backward pass.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1 << 10
    ours = DistributedDataParallel(make_model(), bucket_cap_mb=0.001)
    eager = DistributedDataParallel(copy.deepcopy(ours.module), bucket_cap_mb=0.001)
    with flydsl.torch.record() as report:
        curves = [
            losses(forward, torch.optim.SGD(model.parameters(), lr=0.3).step, model, batches("cpu", seed=rank))
            for forward, model in ((compiled(ours), ours), (eager, eager))
        ]
    assert len(report.programs) > 2
    assert curves[1][-1] < curves[1][0] / 2
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    torch.testing.assert_close(list(ours.parameters()), list(eager.parameters()), rtol=1e-3, atol=1e-4)


class Feed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 6), torch.nn.Linear(6, 4)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


def check_sharding(rank):
    mesh = init_device_mesh("cpu", (2,))

    def fully_sharded(model):
        return [fully_shard(module, mesh=mesh) for module in (*model, model)][-1]

    def tensor_parallel(model):
        return parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})

    for shard, seed in ((fully_sharded, rank), (tensor_parallel, 0)):
        torch.compiler.reset()  # earlier shapes would make these dynamic, which PyTorch 2.13 cannot trace on DTensors
        torch.manual_seed(0)
        whole = torch.nn.Sequential(Feed(), Feed())
        ours, eager = (shard(copy.deepcopy(whole)) for _ in range(2))
        torch.manual_seed(seed)
        data = [(torch.randn(1, 5, 4), torch.randint(3, (1, 5)))] * 3
        with flydsl.torch.record() as report:
            curves = [
                losses(forward, torch.optim.SGD(model.parameters(), lr=0.3).step, model, data)
                for forward, model in ((compiled(ours), ours), (eager, eager))
            ]
        assert len(report.programs) >= 2 and curves[1][-1] < curves[1][0]
        torch.testing.assert_close(*curves, rtol=1e-5, atol=0)
        torch.testing.assert_close(*([x.full_tensor() for x in model.parameters()] for model in (ours, eager)))


def check_sharded_attention(rank):
    torch.manual_seed(0)
    whole = [torch.randn(1, 4, 5, 4, requires_grad=True) for _ in range(3)]
    parts = [distribute_tensor(x.detach(), init_device_mesh("cpu", (2,)), [Shard(1)]).requires_grad_() for x in whole]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.3).sin()

    with sdpa_kernel(SDPBackend.MATH), flydsl.torch.record() as report:  # DTensor knows no other kernel on a CPU
        (found := compiled(attend)(*parts).full_tensor()).sum().backward()
    (expected := attend(*whole)).sum().backward()
    torch.testing.assert_close([found, *(x.grad.full_tensor() for x in parts)], [expected, *(x.grad for x in whole)])
    assert any(node.op == "attention" for node in report.programs[0].function.nodes)


def check_collectives(rank):
    def function(x):
        return collectives.all_reduce(x * 2, "sum", dist.group.WORLD) + x

    x = torch.arange(5.0)
    torch.testing.assert_close(compiled(function)(x + rank), 2 * (2 * x + 1) + x + rank)


if __name__ == "__main__":
    torch.set_num_threads(1)
    own_rank, patience = int(sys.argv[1]), datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=own_rank, world_size=2, timeout=patience)
    check_training(own_rank)
    check_collectives(own_rank)
    check_sharding(own_rank)
    check_sharded_attention(own_rank)
    dist.destroy_process_group()
