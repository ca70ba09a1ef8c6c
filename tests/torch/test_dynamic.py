"""PyTorch's symbolic sizes: eager mode's results and strides, from one program for each range of sizes."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import flydsl.graph as fg
import flydsl.torch
from flydsl.runtime.program import dispatch
from flydsl.torch.aten import LOWERINGS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def observe(function, inputs):
    """The results, the inputs as they are afterwards, and their gradients."""
    inputs = copy.deepcopy(inputs)
    results = tree_leaves(function(*inputs))
    wanted = [x for x in inputs if getattr(x, "requires_grad", False)]
    loss = sum(y.sin().sum() for y in results if getattr(y, "requires_grad", False))
    return results, inputs, torch.autograd.grad(loss, wanted) if wanted else ()


def strides(results):
    tensors = [x for x in results if isinstance(x, torch.Tensor) and x.numel()]
    return [[stride for extent, stride in zip(x.shape, x.stride(), strict=True) if extent > 1] for x in tensors]


def programs(function, cases, dynamic=True, **options):
    """Compares with eager mode for each list of inputs, and returns the programs that ran."""
    compiled = torch.compile(function, backend="flydsl", dynamic=dynamic, options={"fallback": False, **options})
    with flydsl.torch.record() as report:
        for inputs in cases:
            ours, eager = observe(compiled, inputs), observe(function, inputs)
            torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
            assert strides(ours[0]) == strides(eager[0])
    return report.programs


def marked(x, *axes):
    for axis in axes:
        torch._dynamo.mark_dynamic(x, axis)
    return x


@pytest.mark.parametrize("axis", [0, 1])
def test_eight_programs_take_every_length_to_4096(axis, machine):
    lengths = [1, 2, 3, *(edge + k for edge in (16, 64, 256, 512, 1024, 2048) for k in (-1, 0, 1)), 3008, 4095, 4096]
    cases = [[torch.randn((3, n) if axis else (n, 6), device=machine)] for n in [100, *lengths]]
    made = programs(lambda x: x - x.mean(-1, keepdim=True), cases, dynamic=None)
    assert len(made) == 8  # with the first length's, which Dynamo takes to be static


def test_a_marked_axis_is_dynamic_from_the_first_call(device):
    cases = [[marked(torch.randn(n, 8, device=device), 0)] for n in (5, 16, 2)]
    (program,) = programs(lambda x: x.softmax(-1).cumsum(0), cases, dynamic=None)
    assert str(program.signature).endswith("shape[0] is s0, from 2 to 16")


FUNCTIONS = {
    "sizes as values": lambda x: x / x.shape[0] + x.shape[1] ** -0.5 - x.numel() // 3 + 1 / math.sqrt(x.shape[0]),
    "made from sizes": lambda x: (
        torch.arange(len(x), device=x.device)[:, None] * x,
        x.new_full((len(x) + 1,), len(x)),
    ),
    "rounded sizes": lambda x: x[: math.ceil(len(x) / 4)] * int(-len(x) / 2) * (len(x) > 5) + math.floor(len(x) / 3),
    "only sizes": lambda x: x.new_full((3,), len(x)),
    "views": lambda x: x.reshape(-1)[1:-1:2].flip(0) * 2,
    "ends": lambda x: x[-1] + x[1:].sum(0) + x[: len(x) // 2].amax(0),
    "strides": lambda x: (x.t() * 2, x[None].expand(3, -1, -1).permute(1, 2, 0).cos(), x.t()[1:]),
    "joins": lambda x: F.pad(torch.cat([x, x[1:] * 2]), (1, len(x))).roll(1, 1),
    "masks": lambda x: (x @ x.t()).tril().masked_fill(torch.eye(len(x), device=x.device) > 0, -1),
    "sizes as results": lambda x: (x.view(-1) + 1, x.shape[0] * x.shape[1], (x * 2).view(-1).shape[0] + 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_program(name, machine):
    cases = [[torch.randn(shape, device=machine)] for shape in ((6, 9), (15, 4), (9, 14))]
    assert len(programs(FUNCTIONS[name], cases)) == 1


def test_forward_and_backward(machine):
    def function(x, weight, bias):
        hidden = F.gelu(F.linear(F.layer_norm(x, (8,)), weight, bias))
        return hidden[:, 1:].mean(1), hidden[:, -1] / x.shape[1]

    weights = [torch.nn.Parameter(torch.randn(shape, device=machine)) for shape in ((16, 8), (16,))]
    cases = [[torch.randn(b, n, 8, device=machine, requires_grad=True), *weights] for b, n in ((3, 5), (2, 13), (9, 4))]
    assert len(programs(function, cases)) == 2


def test_a_cache_is_written_at_a_dynamic_place(machine):
    def function(cache, x, at):
        cache[:, at : at + x.shape[1]] = x
        x.mul_(2)
        return cache[:, : at + x.shape[1]].sum(1)

    cache = torch.nn.Parameter(torch.randn(2, 90, 8, device=machine), requires_grad=False)
    cases = [[cache, torch.randn(2, n, 8, device=machine), at] for n, at in ((3, 4), (5, 11), (4, 16))]
    (program,) = programs(function, cases)
    assert sum(output.into is not None for output in program.function.outputs) == 2


def test_numbers_that_are_no_sizes(machine):
    x = torch.arange(5, device=machine)
    made = programs(lambda x, n: x * n + n // 2, [[x, n] for n in (7, 9, -3, 0, -4, 1, 1 << 50, -3, 12)])
    assert len(made) == 6


def test_windows_of_wider_tensors(machine):
    cases = [
        [torch.randn(rows, width, device=machine)[:, :n]] for rows, width, n in ((3, 9, 5), (4, 301, 7), (7, 13, 11))
    ]
    assert len(programs(lambda x: x.sum(1), cases)) == 1


def test_a_size_that_a_lowering_needs_as_a_number_compiles_anew_in_silence(machine):
    cases = [[torch.randn(n, device=machine)] for n in (5, 6, 5)]
    assert len(programs(lambda x: F.adaptive_avg_pool1d(x[None], 3), cases)) == 2


def test_pytorch_runs_between_dynamic_programs(machine):
    def function(x):
        return torch.special.bessel_j0((x * 2).flatten())[1:].cos() / x.shape[1]

    cases = [[torch.randn(shape, device=machine)] for shape in ((3, 5), (7, 4), (2, 9))]
    with pytest.warns(flydsl.torch.FallbackWarning, match="bessel"):
        assert len(programs(function, cases, fallback=True)) == 2


def test_a_refusal_is_told_once(machine):
    def function(x):
        return torch.zeros_like(x).scatter_reduce(0, (x > 0).long(), x, "prod", include_self=False) + 1

    with pytest.warns(flydsl.torch.FallbackWarning, match="combines by 'prod'") as caught:
        made = programs(function, [[torch.randn(n, device=machine)] for n in (5, 9, 12)], fallback=True)
    assert len(caught) == 1 and len(made) == 2


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_that_depends_on_the_data(machine):
    cases = [[torch.randperm(20, device=machine) - n + 0.5] for n in (5, 9, 12, 19, 20)]
    with pytest.warns(flydsl.torch.FallbackWarning):
        made = programs(lambda x: x[x > 0].sqrt().cumsum(0), cases, dynamic=False, fallback=True)
    assert [bool(program.signature) for program in made] == [False, True, False, False]


def test_meta_tensors():
    compiled = torch.compile(lambda x: x.t().cos(), backend="flydsl", dynamic=True, options={"target": "gfx950"})
    with flydsl.torch.record() as report:
        results = [compiled(torch.empty(shape, device="meta")) for shape in ((3, 5), (9, 4))]
    assert [(y.shape, y.stride()) for y in results] == [((5, 3), (1, 5)), ((4, 9), (1, 4))]
    assert len(report.programs) == 1


def test_a_float_is_a_constant_until_it_changes(machine):
    cases = [[torch.randn(n, device=machine), scale] for n, scale in ((3, 0.5), (4, 0.5), (5, 1.5), (6, 2.5), (7, 3.5))]
    made = programs(lambda x, scale: x * scale, cases)
    assert [len(program.inputs) for program in made] == [1, 2]


def test_saved_logits_are_padded(machine):
    def function(x, weight):
        return F.log_softmax(F.linear(x, weight), -1)[:, 3].sum()

    weight = torch.nn.Parameter(torch.randn(515, 4, device=machine))
    _, backward = programs(function, [[torch.randn(n, 4, device=machine), weight] for n in (12, 5)])
    assert any(spec.shape[1:] == (544,) for spec in backward.inputs.values())


def test_a_lowering_that_refuses_dynamic_sizes_gets_static_ones(machine, monkeypatch):
    def cosine(out, x):
        if not isinstance(out.shape[0], int):
            raise flydsl.ArgumentError("it needs a static length")
        return fg.cos(x)

    monkeypatch.setitem(LOWERINGS, "aten.cos", cosine)
    made = programs(lambda x: x.cos(), [[torch.randn(n, device=machine)] for n in (5, 6, 5)])
    assert [program.signature for program in made] == [None, None]


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_truth_value_that_depends_on_the_data(machine):
    cases = [[torch.rand(n, device=machine) * sign] for n, sign in ((5, 1), (5, -1), (9, -1))]
    programs(lambda x: x.cos() * (x.sum() > 0).item(), cases)


@torch.library.custom_op("flydsl_tests::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


by_columns.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
def test_an_operator_that_gives_other_strides_than_it_promised(machine):
    cases = [[torch.randn(shape, device=machine)] for shape in ((3, 5), (7, 4))]
    assert len(programs(lambda x: by_columns(x).cumsum(1).sum(0), cases, fallback=True)) == 1


def test_a_convolution_is_trained_on_pictures_of_any_length(machine):
    weight = torch.nn.Parameter(torch.randn(4, 3, 3, device=machine))
    cases = [[torch.randn(b, 3, n, device=machine), weight] for b, n in ((5, 11), (2, 15), (7, 9))]
    assert len(programs(lambda x, weight: F.conv1d(x, weight, padding=1), cases)) == 2


def test_repeated_heads_are_not_copied(machine):
    def function(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def inputs(batch, length):
        shapes = ((batch, heads, length, 16) for heads in (4, 2, 2))
        return [marked(torch.randn(shape, device=machine, requires_grad=True), 0, 2) for shape in shapes]

    made = programs(function, [inputs(3, 7), inputs(2, 15)], dynamic=None)
    nodes = [node for program in made for node in program.function.nodes if node.op.startswith("attention")]
    assert len(made) == 2 and {node.operands[1].shape[1] for node in nodes} == {2}


def test_attention_has_eager_modes_layout_which_a_view_relies_on(machine):
    def function(x, mask):
        q = x.transpose(1, 2)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y = F.scaled_dot_product_attention(q, q, q, mask)
        return y, y.view(-1, 8) * 2

    cases = [[torch.randn(shape, device=machine) for shape in ((2, n, 3, 8), (n, n))] for n in (5, 7)]
    assert len(programs(function, cases)) == 1


def test_a_language_model_takes_any_batch_and_length(machine):
    model = pytest.importorskip("tests.torch.test_models").gpt2(layers=1)[0].to(machine).eval()
    cases = [[torch.randint(61, shape, device=machine)] for shape in ((2, 9), (3, 5), (5, 16))]
    with torch.no_grad():
        assert len(programs(lambda tokens: model(tokens).logits, cases)) == 1


def halves(x, gain):
    library = torch if isinstance(x, torch.Tensor) else fg
    y = library.tanh(x * gain)
    return y[1:] * y[:-1], y.sum(0) / x.shape[0], y[: x.shape[0] // 2] * (2 if x.shape[0] > 12 else 3)


@pytest.mark.parametrize("backend", [None, "flydsl", "aot_eager"])
def test_a_jit_function_keeps_its_dynamic_axes_in_both_passes(backend, machine, monkeypatch):
    jitted, traces = fg.jit(halves, dynamic={"x": [0]}), []
    compile_function = dispatch.compile_function
    monkeypatch.setattr(dispatch, "compile_function", lambda *xs, **ks: traces.append(0) or compile_function(*xs, **ks))

    def function(x, gain):
        return [y.flatten() * len(y) for y in jitted(x, gain=gain)]

    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, dynamic=True, fullgraph=True) if backend else function
    for n in (6, 11, 8, 15, 20):
        inputs = [torch.randn(shape, device=machine, requires_grad=True) for shape in ((n, 4), (4,))]
        eager = observe(lambda *xs: [y.flatten() * len(y) for y in halves(*xs)], inputs)
        torch.testing.assert_close(observe(compiled, inputs), eager, rtol=1e-4, atol=1e-4)
    assert len(traces) == 6  # both passes, up to 12, to 16 and beyond
    assert counter.frame_count == (2 if backend else 0)


@pytest.mark.gpu
def test_each_size_is_replayed():
    def function(x, weight):
        return F.rms_norm(x @ weight, (8,), eps=1e-3).flatten(0, 1).cumsum(0) / x.shape[1]

    compiled = torch.compile(function, backend="flydsl", dynamic=True, mode="reduce-overhead")
    weight = torch.nn.Parameter(torch.randn(8, 8, device="cuda"))
    for batch, length in [(3, 5), (4, 9), (2, 40)] * 4:
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(batch, length, 8, device="cuda", requires_grad=True)
        with flydsl.torch.record() as report:
            ours = observe(lambda x: compiled(x, weight), [x])
        torch.testing.assert_close(ours, observe(lambda x: function(x, weight), [x]), rtol=1e-4, atol=1e-4)
        del ours
    assert not report.programs  # the last call launched nothing from Python
