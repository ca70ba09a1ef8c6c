"""Stands in for the kernels, so that a test of many lowerings checks only the lowerings, and quickly."""

import types

import torch

from flydsl.graph.ir.reference import evaluate, to_numpy
from flydsl.graph.passes.simplify import simplify


class ReferenceProgram:
    kernels, early_inputs = (), frozenset()
    buffers = types.SimpleNamespace(launchers=())

    def __init__(self, function, target, schedule, lazy):
        self.function = simplify(function)

    def run(self, tensors, like, follows=False):
        results = []
        for output, array in zip(self.function.outputs, evaluate(self.function, *map(to_numpy, tensors)), strict=True):
            dtype = getattr(torch, output.value.dtype.name)
            data = torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(dtype)
            if output.into is None:
                place = torch.empty_strided(array.shape, output.strides, dtype=dtype, device=like)
            else:
                place = tensors[self.function.inputs.index(output.into)].detach()
            results.append(place.copy_(data))
        return results
