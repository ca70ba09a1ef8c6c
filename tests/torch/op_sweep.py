"""Compares the backend with eager mode on PyTorch's own operator samples.

    python -m tests.torch.op_sweep results.jsonl [operator ...]   # resumes where the file ends
    python -m tests.torch.op_sweep results.jsonl --table          # prints docs/pytorch-coverage.md

Samples go straight to AOTAutograd, since Dynamo would only add time.
"""

import argparse
import collections
import copy
import json
import math
import textwrap
import warnings
from pathlib import Path

import torch
from torch._functorch.aot_autograd import aot_function
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import flydsl.torch
from benchmarks.accuracy import error_over_bar
from flydsl.torch.compiler import aot_arguments
from flydsl.torch.options import Options
from flydsl.torch.passes import attention
from flydsl.torch.run import execution
from tests.torch.reference_program import ReferenceProgram

DTYPES = ("float32", "bfloat16", "int64")
GRADIENT = " gradient"  # after a dtype
OPERATORS = {op.full_name: op for op in op_db}
# Two runs of these need not agree: their results are random or uninitialised.
_UNREPEATABLE = ("empty", "rand", "dropout", "bernoulli", "uniform", "rrelu", "multinomial", "lowrank", "resize")
_DISTRIBUTIONS = ("normal", "log_normal", "cauchy", "exponential", "geometric")
_LEAVE_TIES_OPEN = ("sort", "argsort", "topk", "kthvalue")  # so their samples get distinct elements
_NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    GuardOnDataDependentSymNode,
)


def is_repeatable(op):
    if op.name in ("__rand__", "native_dropout_backward"):
        return True
    return op.name not in _DISTRIBUTIONS and not any(word in op.name for word in _UNREPEATABLE)


def dtypes_of(op):
    if op.name.startswith("jiterator"):  # these claim the CPU, and run only on a GPU
        return []
    return [name for name in DTYPES if getattr(torch, name) in op.supported_dtypes("cpu")]


def _dropout(op, sample):
    return sample.args[9] if op.name.endswith("multi_head_attention_forward") else sample.kwargs.get("dropout_p")


def samples_of(op, dtype):
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", getattr(torch, dtype.removesuffix(GRADIENT)), requires_grad=GRADIENT in dtype)
    samples = [sample for sample in samples if not _dropout(op, sample)]
    for sample in samples if op.name in _LEAVE_TIES_OPEN and GRADIENT not in dtype else ():
        _make_distinct(sample.input)
    return samples


def _make_distinct(x):
    numbers = torch.randperm(x.numel()).view(x.shape)
    x.copy_((numbers + 0x2000).short().view(x.dtype) if x.dtype == torch.bfloat16 else numbers - x.numel() // 2)


def _as_function(op, sample):
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(k, leaf) for k, leaf in enumerate(leaves)], tree)
        return tree_leaves(op.op(first, *args, **kwargs))

    return function, [leaves[k] for k in places]


def _in_float64(sample):
    """A sample that names a float dtype for its result, as those of `linspace` do, has to name the wide one."""
    wide = copy.copy(sample)
    is_float = getattr(sample.kwargs.get("dtype"), "is_floating_point", False)
    wide.kwargs = sample.kwargs | ({"dtype": torch.float64} if is_float else {})
    return wide


def _copies(tensors):
    """Some operators change their inputs. A clone would lose a sample's strides and offset."""
    copies = [copy.deepcopy(x.detach()) if x.layout == torch.strided else x.detach().clone() for x in tensors]
    return [each.requires_grad_(x.requires_grad) for each, x in zip(copies, tensors, strict=True)]


def _observe(function, inputs):
    """The results, the inputs as they are afterwards, and their gradients if they want any."""
    results = function(*inputs)
    wanted = [x for x in inputs if x.requires_grad]
    differentiable = [y for y in results if getattr(y, "requires_grad", False)]
    if not (wanted and differentiable):
        return results + inputs
    cotangents = [torch.arange(y.numel()).remainder(5).sub(1.5).view(y.shape).to(y.dtype) for y in differentiable]
    gradients = torch.autograd.grad(differentiable, wanted, cotangents, materialize_grads=True)
    return results + inputs + [x.contiguous() for x in gradients]


def _is_accurate(result, eager, exact):
    """Within PyTorch's own tolerance of eager mode, or else about as near to float64 as eager mode is."""
    try:
        torch.testing.assert_close(result, eager, equal_nan=True)
    except AssertionError:
        if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
            return False
        return error_over_bar(result.detach(), eager.detach(), [exact().double()]) <= 1
    return True


def _strides(x):
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or not x.numel():
        return None
    return [stride for extent, stride in zip(x.shape, x.stride(), strict=True) if extent > 1]


def check_sample(op, sample, dynamic=False):
    """The outcome, a detail, and whether any program ran."""
    function, tensors = _as_function(op, sample)
    try:
        expected = _observe(function, _copies(tensors))
    except (RuntimeError, AssertionError) as error:
        return "untraceable", f"eager mode fails: {error}", False
    compiled = aot_function(function, dynamic=dynamic, **aot_arguments(Options(fallback=False)))
    traced = []
    try:
        with attention.as_one_operator(), flydsl.torch.record() as report:
            traced = report.programs
            results = _observe(compiled, _copies(tensors))
    except flydsl.torch.FallbackError as error:
        return "fallback", f"{error.fallbacks[0].operator}: {error.fallbacks[0].reason}", False
    except Exception as error:
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return "error" if traced or _is_ours(error) else "untraceable", detail, False

    def exact(position):
        wide = [x.double() if x.is_floating_point() else x for x in _copies(tensors)]
        return _observe(_as_function(op, _in_float64(sample))[0], wide)[position].detach()

    for position, (result, eager) in enumerate(zip(results, expected, strict=True)):
        if not _is_accurate(result, eager, lambda position=position: exact(position)):
            shapes = tree_map_only(torch.Tensor, lambda x: tuple(x.shape), (sample.input, sample.args, sample.kwargs))
            return "wrong", f"output {position} for {shapes}", True
    if list(map(_strides, results)) != list(map(_strides, expected)):
        return "strides", f"{list(map(_strides, results))} for {list(map(_strides, expected))}", True
    return "pass", "", bool(report.programs)


def _is_ours(error):
    """Whether it came from this package, and not from PyTorch's tracing."""
    package, frames = str(Path(flydsl.__file__).parent), error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith(package):
        frames = frames.tb_next
    return frames is not None and not isinstance(error, _NEEDS_DATA)


def check(name, dtype, limit=None, dynamic=False):
    """Stops at the first sample that does not run or is wrong. `limit` takes so many, evenly spaced."""
    record = {"operator": name, "dtype": dtype, "outcome": "pass", "detail": "", "samples": 0, "kernels": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = samples_of(OPERATORS[name], dtype)
        record["of"] = len(samples)
        for sample in samples[::-1][:: math.ceil(len(samples) / limit) if limit and samples else 1]:
            outcome, detail, ran = check_sample(OPERATORS[name], sample, dynamic)
            record["samples"] += 1
            record["kernels"] |= ran
            if outcome != "pass":
                record.update(outcome=outcome, detail=detail)
                if outcome != "strides":
                    break
    return record


def _read(path):
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(record["operator"], record["dtype"]): record for record in records}


def _is_partial(record):
    return record["outcome"] in ("pass", "strides") and record["samples"] < record.get("of", 0)


def _is_done(record, limit):
    return record is not None and (limit is not None or not _is_partial(record))


def sweep(path, names, limit, gradients, dynamic):
    """Operators with few samples go first. Those that are named run again."""
    done = {} if names else _read(path)
    jobs, counts = [], {}
    for name in names or OPERATORS:
        op = OPERATORS[name]
        dtypes = dtypes_of(op) if is_repeatable(op) else []
        if gradients:
            dtypes = ["float32" + GRADIENT] if op.supports_autograd and "float32" in dtypes else []
        if remaining := [(name, dtype) for dtype in dtypes if not _is_done(done.get((name, dtype)), limit)]:
            jobs += remaining
            counts[name] = len(samples_of(op, dtypes[0]))
    for name, dtype in sorted(jobs, key=lambda job: counts[job[0]]):
        record = check(name, dtype, limit, dynamic)
        with path.open("a") as file:
            print(json.dumps(record), file=file)
        if record["outcome"] != "pass":
            print(name, dtype, record["outcome"], record["detail"], flush=True)


_PREAMBLE = """# PyTorch operator coverage

Generated by `python -m tests.torch.op_sweep` on the simulator, from the operator samples (`op_db`) of PyTorch
{version}. An operator passes if all its samples give eager mode's values, dtypes and strides with no fallback, in each
of float32, bfloat16 and int64 that it supports. A float must be within `torch.testing.assert_close` of eager mode's, or
have at most about twice eager mode's error against float64. Samples with dropout are left out.
"""
_WORST_FIRST = ("wrong", "error", "untraceable", "fallback", "pending", "strides", "partial")
_GROUPS = {
    "kernels": "Pass, as kernels",
    "views": "Pass, as views that need no kernel",
    "partial": "Pass the samples that were run, which were not all of them",
    "strides": "Right values with no fallback, but other strides than eager mode's in some sample",
    "fallback": "Run in PyTorch, in some sample or dtype",
    "untraceable": "PyTorch cannot run some sample on the CPU, or trace it without its data",
    "error": "Raise an error",
    "wrong": "Differ from eager mode",
    "unrepeatable": "Not compared, because their values are random or uninitialised",
    "pending": "Not run",
}


def _group(op, records):
    if not is_repeatable(op):
        return "unrepeatable"
    outcomes = {record["outcome"] for record in records if record}
    outcomes |= {"partial" for record in records if record and _is_partial(record)}
    outcomes |= set() if all(records) else {"pending"}
    worst = next((outcome for outcome in _WORST_FIRST if outcome in outcomes), None)
    return worst or ("kernels" if any(record["kernels"] for record in records) else "views")


def table(path):
    done, groups = _read(path), collections.defaultdict(list)
    for name, op in sorted(OPERATORS.items()):
        if dtypes_of(op):
            groups[_group(op, [done.get((name, dtype)) for dtype in dtypes_of(op)])].append(name)
    lines = [
        _PREAMBLE.format(version=torch.__version__),
        "| Outcome | Operators |\n|---|---|",
        *(f"| {title} | {len(groups[group])} |" for group, title in _GROUPS.items()),
        "\n| dtype | Operators run | Pass the samples run | Those samples |\n|---|---|---|---|",
    ]
    for dtype in (*DTYPES, "float32" + GRADIENT):
        records = [record for record in done.values() if record["dtype"] == dtype]
        passed = [record["samples"] for record in records if record["outcome"] == "pass"]
        lines += [f"| {dtype} | {len(records)} | {len(passed)} | {sum(passed)} |"] if records else []
    for group, title in _GROUPS.items():
        if groups[group]:
            lines += [f"\n## {title}\n", textwrap.fill(" ".join(f"`{name}`" for name in groups[group]), 120)]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("operators", nargs="*", metavar="operator")
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--limit", type=int, help="the most samples of each operator and dtype")
    parser.add_argument("--gradients", action="store_true", help="compare float32 gradients too")
    parser.add_argument("--dynamic", action="store_true", help="trace every extent as a symbolic size")
    parser.add_argument("--reference", action="store_true", help="evaluate graphs with NumPy, to check only lowerings")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.operators) - set(OPERATORS):
        parser.error(f"op_db has no {', '.join(sorted(unknown))}")
    if arguments.reference and arguments.dynamic:
        parser.error("the reference takes only static sizes")
    if arguments.reference:
        execution.compile_function = ReferenceProgram
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if arguments.table:
        print(table(arguments.results))
    else:
        sweep(arguments.results, arguments.operators, arguments.limit, arguments.gradients, arguments.dynamic)


if __name__ == "__main__":
    main()
