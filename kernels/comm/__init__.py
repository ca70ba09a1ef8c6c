"""Collectives over buffers that the GPUs of one machine can all read. They have not run across real GPUs."""

from __future__ import annotations

import math
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import flydsl.compiler as flyc
import flydsl.graph as fg
from flydsl.errors import ArgumentError, TargetError
from flydsl.kernels._checks import FLOATS, FP8, count, expect, multiple
from flydsl.kernels.comm import collectives
from flydsl.kernels.common import VECTOR_BYTES

if TYPE_CHECKING:
    from torch import Tensor

MAX_CAPACITY = 1 << 30
MAX_FEATURES = 16384  # a block keeps a row in its registers
MAX_BLOCKS = 64
# Flags lie in ordinary device memory, which AMD promises to peers only between kernels. PyTorch's own collectives
# signal through the same memory on these chips; on others a peer may never see a flag.
_SIGNALLING_AMD = ("gfx942", "gfx950")
_GATHERED = (*FLOATS, *FP8, fg.float64, fg.int8, fg.uint8, fg.int16, fg.int32, fg.int64)


def _checked_capacity(ranks: int, capacity: int, blocks: int) -> int:
    count("ranks", ranks, collectives.MAX_RANKS)
    count("capacity", capacity, MAX_CAPACITY)
    count("blocks", blocks, MAX_BLOCKS)
    return -(-capacity // 256) * 256


class Group:
    """Up to 8 ranks, from `connect` or `local_group`. All must make the same calls, in one order, each on one stream.

    Arguments are contiguous PyTorch tensors. In a local group, all but a weight have a first axis for the ranks.
    """

    def __init__(self, buffer: Tensor, peers: collectives.Peers, leading: Sequence[int], keep: Any = None) -> None:
        self.buffer, self.peers, self._leading, self._keep = buffer, peers, tuple(leading), keep

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, made in float32. Every rank gets the same bits."""
        shape = self._staged(x, FLOATS)
        out, elements, peers = x.new_empty(x.shape), math.prod(shape), self.peers
        # A second round pays once every rank has whole turns to sum: each then reads the data twice, not `size` times.
        turn_bytes = peers.blocks * collectives.THREADS * VECTOR_BYTES
        two_rounds = peers.size > 2 and elements * x.itemsize >= peers.size * turn_bytes
        if elements:
            collectives.all_reduce(*self._flat(x=x, out=out), peers, elements, two_rounds)
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked along a new axis."""
        shape = self._staged(x, _GATHERED)
        out = x.new_empty((*self._leading, self.peers.size, *shape))
        if x.numel():
            collectives.all_gather(*self._flat(x=x, out=out), self.peers, math.prod(shape))
        return out

    def all_reduce_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        """Adds `all_reduce(x)` to `residual`, in place, and returns the RMSNorm of that."""
        *rows, features = self._staged(x, FLOATS) or (1,)
        dtype = fg.spec((), x.dtype).dtype
        expect("residual", residual, (dtype,), *x.shape)
        expect("weight", weight, (dtype,), features)
        multiple("x", "the length of a row", features, VECTOR_BYTES // x.itemsize)
        count("the length of a row of x", features, MAX_FEATURES)
        out = x.new_empty(x.shape)
        if x.numel():
            tensors = self._flat(x=x, residual=residual, weight=weight, out=out)
            collectives.all_reduce_rms_norm(*tensors, self.peers, (math.prod(rows), features), eps)
        return out

    def _staged(self, x: Tensor, dtypes: Sequence[fg.DType]) -> tuple[int, ...]:
        """One rank's shape."""
        if not isinstance(x, type(self.buffer)):
            raise ArgumentError(f"x: expected a PyTorch tensor, got {type(x).__name__}")
        expect("x", x, dtypes, ...)
        shape = tuple(x.shape)
        if shape[: len(self._leading)] != self._leading:
            raise ArgumentError(f"x: expected a first axis for the {self.peers.size} local ranks, got shape {shape}")
        if (size := x.nbytes // self.peers.local) > self.peers.capacity:
            raise ArgumentError(f"x: its {size} bytes are more than the group's capacity of {self.peers.capacity}")
        return shape[len(self._leading) :]

    def _flat(self, **tensors: Tensor) -> list[Any]:
        """The launcher's view of these tensors, and then of the buffer."""
        for name, x in tensors.items():
            if x.device != self.buffer.device:
                raise ArgumentError(f"{name}: it is on {x.device}, but the group is on {self.buffer.device}")
            if not x.is_contiguous() or x.data_ptr() % VECTOR_BYTES:
                raise ArgumentError(f"{name}: it must be contiguous, and aligned to {VECTOR_BYTES} bytes")
        flat = (x.detach().view(-1) for x in (*tensors.values(), self.buffer))
        return [flyc.from_dlpack(x, assumed_align=VECTOR_BYTES) for x in flat]


def local_group(ranks: int, capacity: int = 1 << 20, device: Any = "cpu", blocks: int = 4) -> Group:
    """Ranks that share one device and run together in each launch, for developing and testing without several GPUs."""
    import torch

    capacity = _checked_capacity(ranks, capacity, blocks)
    count("blocks", blocks, MAX_BLOCKS // ranks)
    if torch.device(device).type == "cuda":  # blocks wait for each other, and a unit is sure to hold only one
        units = torch.cuda.get_device_properties(device).multi_processor_count
        count("ranks", ranks, units)
        blocks = min(blocks, units // ranks)
    size = collectives.buffer_bytes(blocks, capacity)
    peers = collectives.Peers(tuple(rank * size for rank in range(ranks)), 0, ranks, blocks, capacity)
    return Group(torch.zeros(ranks * size, dtype=torch.uint8, device=device), peers, (ranks,))


def connect(process_group: Any = None, capacity: int = 1 << 24, blocks: int = 32) -> Group:
    """Every process of a `torch.distributed` group calls this, with its GPU current, to map the others' buffers.

    `capacity` is the most bytes that a rank gives to one call.
    """
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        raise ArgumentError("process_group: call torch.distributed.init_process_group first")
    group = dist.group.WORLD if process_group is None else process_group
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    everyone: list[Any] = [None] * ranks
    dist.all_gather_object(everyone, (socket.gethostname(), capacity, blocks), group)
    if len(hosts := sorted({host for host, *_ in everyone})) > 1:
        raise ArgumentError(f"process_group: it spans the machines {hosts}; use torch.distributed's collectives there")
    if len(set(everyone)) > 1:
        raise ArgumentError(f"capacity, blocks: the ranks must agree, but gave {[given for _, *given in everyone]}")
    capacity = _checked_capacity(ranks, capacity, blocks)

    from torch.distributed import _symmetric_memory as symmetric

    device = torch.device("cuda", torch.cuda.current_device())
    chip = torch.cuda.get_device_properties(device).gcnArchName.split(":")[0] if torch.version.hip else None
    if ranks > 1 and chip not in (None, *_SIGNALLING_AMD):
        raise TargetError(f"peers cannot signal each other on {chip}; use torch.distributed's collectives there")
    buffer = symmetric.empty(collectives.buffer_bytes(blocks, capacity), dtype=torch.uint8, device=device).zero_()
    handle = symmetric.rendezvous(buffer, group)
    torch.cuda.synchronize()
    dist.barrier(group)  # nobody may signal into a buffer that is still to be cleared
    starts = [handle.get_buffer(peer, buffer.shape, buffer.dtype).data_ptr() for peer in range(ranks)]
    offsets = tuple(start - buffer.data_ptr() for start in starts)
    return Group(buffer, collectives.Peers(offsets, rank, 1, blocks, capacity), (), keep=handle)
