"""What `torch.compile` promises beyond values: fallbacks, aliasing, mutation, changing sizes and options."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import flydsl
import flydsl.torch


def compiled(function, **options):
    return torch.compile(function, backend="flydsl", options=options)


def mode_between(x):
    y = x * 2
    commonest = y.t().mode(dim=0, keepdim=True).values
    return commonest.t() + y


MODE_LINE = mode_between.__code__.co_firstlineno + 2


def test_an_unknown_operator_runs_in_pytorch_and_is_reported_once(device):
    x, function = torch.randn(3, 5, device=device), compiled(mode_between)
    with pytest.warns(flydsl.torch.FallbackWarning, match=f"aten.mode.* at test_backend.py:{MODE_LINE}"):
        torch.testing.assert_close(function(x), mode_between(x))
    with warnings.catch_warnings(), flydsl.torch.record() as report:
        warnings.simplefilter("error", flydsl.torch.FallbackWarning)
        function(x)
    assert len(report.programs) == 2
    assert [fallback.location.line for fallback in report.fallbacks] == [MODE_LINE]
    assert "aten.mode" in str(report)


def test_fallback_can_be_forbidden():
    function = compiled(mode_between, fallback=False)
    for _ in range(2):
        with pytest.raises(flydsl.CompileError, match=rf"(?s)^test_backend.py:{MODE_LINE}: .*aten.mode"):
            function(torch.randn(3, 5))


def test_a_refused_form_and_an_unknown_dtype_fall_back():
    def function(x, z):
        return (x + 1 < 300).int() * 2, z / z

    x, z = torch.arange(200, dtype=torch.uint8), torch.randn(4, dtype=torch.complex64)
    with pytest.warns(flydsl.torch.FallbackWarning), flydsl.torch.record() as report:
        torch.testing.assert_close(compiled(function)(x, z), function(x, z))
    reasons = " ".join(fallback.reason for fallback in report.fallbacks)
    assert "300" in reasons and "complex64" in reasons


def test_outputs_alias_what_they_do_in_eager(device):
    def function(x):
        y = x + 1
        return x[1:], y, y.t(), x.clone(), x + 1

    x = torch.randn(4, 6, device=device)
    results = view, y, transposed, clone, again = compiled(function, fallback=False)(x)
    torch.testing.assert_close(results, function(x), check_stride=True)
    assert view.data_ptr() == x[1:].data_ptr() and transposed.data_ptr() == y.data_ptr()
    assert clone.data_ptr() != x.data_ptr() and again.data_ptr() != y.data_ptr()


def test_inputs_are_mutated(device):
    def function(x, y):
        x.copy_(x.t() + y)
        y[1:3].mul_(2)
        return x.sum(0) + y

    ours = torch.randn(5, 5, device=device), torch.randn(5, device=device)
    theirs = [tensor.clone() for tensor in ours]
    torch.testing.assert_close(compiled(function, fallback=False)(*ours), function(*theirs))
    torch.testing.assert_close(list(ours), theirs)


def test_tensors_that_start_at_an_odd_byte():
    def function(x, y):
        return x.add_(y) * 2

    x, y = (torch.frombuffer(bytearray(21), dtype=torch.float32, offset=1).fill_(value) for value in (1, 2))
    assert compiled(function, fallback=False)(x, y).tolist() == [6] * 5
    assert x.tolist() == [3] * 5


def test_updates_keep_their_order_and_their_aliases(device):
    def function(a, b, c):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        c[0] += torch.special.bessel_j0(a)  # PyTorch's operator reads `a`, and sees the new value
        return a, b[1:], c.sum(0) + b

    ours = [torch.randn(shape, device=device) for shape in ((5,), (5,), (2, 5))]
    theirs = [tensor.clone() for tensor in ours]
    with pytest.warns(flydsl.torch.FallbackWarning):
        results = compiled(function)(*ours)
    torch.testing.assert_close((results, ours), (function(*theirs), theirs))
    assert results[0] is ours[0] and results[1].data_ptr() == ours[1][1:].data_ptr()


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
def test_inputs_that_overlap_one_that_is_changed(device):
    def function(a, b):
        a.mul_(2)
        return a + b

    ours = torch.randn(8, device=device)
    theirs = ours.clone()
    for first, second in ((slice(0, 4), slice(4, 8)), (slice(0, 4), slice(2, 6)), (slice(0, 8, 2), slice(1, 8, 2))):
        torch._dynamo.reset()
        result = compiled(function)(ours[first], ours[second])
        torch.testing.assert_close((result, ours), (function(theirs[first], theirs[second]), theirs))


def test_strided_and_misaligned_inputs_keep_eagers_output_strides(matches_eager, device):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    y = torch.randn(81, device=device)[1:].view(8, 10)[::2, :5]
    matches_eager(lambda x, y: (x * y, y.t() + 1), x, y)


def test_symbolic_sizes_and_a_float_that_changes(device):
    def function(x, scale):
        return (x.reshape(x.shape[0] * 2, -1) * scale).sum(-1) / x.shape[0] + torch.arange(2 * len(x), device=x.device)

    dynamic = torch.compile(function, backend="flydsl", dynamic=True, options={"fallback": False})
    with flydsl.torch.record() as report:
        for rows, scale in ((3, 0.5), (5, 1.5), (3, 0.5)):
            x = torch.randn(rows, 8, device=device)
            torch.testing.assert_close(dynamic(x, scale), function(x, scale))
    assert len(report.programs) == 2


def test_a_function_without_inputs(matches_eager, device):
    matches_eager(lambda: torch.arange(7, device=device) * 3)


def test_gradients_flow_through_a_compiled_function():
    def loss(x, weight):
        return (torch.nn.functional.silu(x * weight).softmax(-1) * x).sum()

    inputs = torch.randn(4, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    ours = torch.autograd.grad(compiled(loss, fallback=False)(*inputs), inputs)
    torch.testing.assert_close(ours, torch.autograd.grad(loss(*inputs), inputs))


def test_meta_tensors_compile_for_a_target_under_a_schedule():
    def unfused(s):
        s["reduce0"].compute_root()

    x, counts = torch.empty(64, 256, device="meta"), []
    for options in ({}, {"schedule": unfused}):
        with flydsl.torch.record() as report:
            result = compiled(lambda x: x / x.sum(-1, keepdim=True), target="gfx950", **options)(x)
        (program,) = report.programs
        assert (result.shape, result.device, program.target.name) == (x.shape, x.device, "gfx950")
        counts.append(len(program.kernels))
    assert counts == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallbak": False}, "'fallbak' is not an option"),
        ({"target": "gfx9"}, "gfx9"),
        ({"fallback": 0}, "True or"),
        ({"tune": -1}, "positive number of seconds"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


def test_tuning_without_a_gpu_keeps_the_default_plans(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    x, function = torch.randn(9), torch.compile(lambda x: x * 3, backend="flydsl", mode="max-autotune-no-cudagraphs")
    with pytest.warns(RuntimeWarning, match="was not tuned"):
        torch.testing.assert_close(function(x), x * 3)


def test_the_backend_is_found_without_an_import():
    from importlib.metadata import entry_points

    if "flydsl" not in entry_points(group="torch_dynamo_backends").names:
        pytest.skip("the package is not installed")
    script = "import torch; print(torch.compile(lambda x: x + 1, backend='flydsl')(torch.ones(2)).tolist())"
    environment = {**os.environ, "FLYDSL_DEVICE": "simulator"}
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert finished.stdout.strip() == "[2.0, 2.0]", finished.stderr


def test_pytorchs_own_transformer_layer(device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, activation="gelu", norm_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 16), layer, torch.nn.LogSoftmax(-1)).to(device).eval()
    tokens = torch.randint(50, (5, 3), device=device)
    with torch.inference_mode(), flydsl.torch.record() as report:
        torch.testing.assert_close(compiled(model)(tokens), model(tokens), rtol=1e-4, atol=1e-4)
    assert len(report.programs) == 1 and not report.fallbacks


@pytest.mark.filterwarnings("ignore::flydsl.torch.FallbackWarning")
def test_a_shape_that_depends_on_the_data():
    def function(x):
        positive = x[x > 0]
        return positive * 2 + positive.shape[0]

    whole = torch.compile(function, backend="flydsl", fullgraph=True)
    for x in (torch.tensor([1.0, -2, 3]), torch.tensor([1.0, 2, 3]), torch.tensor([-1.0, -2, -3])):
        torch.testing.assert_close(whole(x), function(x))


def test_a_profile_names_each_kernel_with_its_lines(machine):
    function, x = compiled(lambda x: x.exp().sum()), torch.ones(4, device=machine)
    line = sys._getframe().f_lineno - 1
    with flydsl.torch.record() as report:
        results = [function(x) for _ in range(3)]
    with torch.profiler.profile() as profile:
        assert function(x) == results[0]
    named = [event for event in profile.events() if event.name.endswith(f" test_backend.py:{line}")]
    assert [event.name.split()[0] for event in named] == [kernel.name for kernel in report.programs[0].kernels]
    assert machine == "cpu" or named[0].device_time_total > 0
