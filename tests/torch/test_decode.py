"""A decode step of an unchanged Hugging Face model, with a static cache."""

import copy

import pytest
import torch

import flydsl.torch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def decoder(device, hidden, layers, batch, prompt):
    """A function for the next logits, the same on a copy of the cache, and the cache."""
    torch.manual_seed(0)
    heads = {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 128}
    config = transformers.LlamaConfig(
        hidden_size=hidden, intermediate_size=2 * hidden, num_hidden_layers=layers, vocab_size=256, **heads
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
        cache, tokens = transformers.StaticCache(config, prompt + 16), torch.randint(256, (batch, prompt))
    model(tokens, past_key_values=cache, use_cache=True)

    def step(cache):
        return lambda token: model(token, past_key_values=cache, use_cache=True).logits

    return step(cache), step(copy.deepcopy(cache)), cache, tokens[:, :1].clone()


def assert_near(actual, expected):
    assert (actual.float() - expected.float()).norm() < 0.02 * expected.float().norm()


@torch.no_grad()
def test_a_layer_is_five_kernels_that_overlap(monkeypatch):
    """The sanitizer checks what each kernel reads before its wait, also across the programs of the step."""
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    ours, eager, _, token = decoder("cpu", 256, 2, 1, 9)
    with flydsl.torch.record() as report:
        assert_near(torch.compile(ours, backend="flydsl", options={"target": "sm_90"})(token), eager(token))
    _, feed_forward, attention, _ = report.programs
    assert (len(attention.kernels), len(feed_forward.kernels)) == (3, 2)
    assert all(follows for *_, follows in feed_forward._executions)


@torch.no_grad()
def test_a_weight_that_the_graph_computes_is_waited_for(monkeypatch):
    def function(x, weight):
        weight = (weight - weight.amax(0) / 8).sign()
        for _ in range(11):
            x = torch.nn.functional.rms_norm(x @ weight.T, (192,))
        return x

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    x, weight = torch.randn(2, 192).bfloat16(), torch.randn(192, 192).bfloat16()
    with flydsl.torch.record() as report:
        assert_near(
            torch.compile(function, backend="flydsl", options={"target": "sm_90"})(x, weight), function(x, weight)
        )
    layer = report.programs[1]
    assert layer.early_inputs and not any(follows for *_, follows in layer._executions)


@pytest.mark.gpu
@torch.no_grad()
def test_ten_thousand_replays_give_the_same_bits_beside_a_busy_stream(monkeypatch):
    monkeypatch.setenv("FLYDSL_SANITIZE", "0")  # whose fills would keep the kernels from overlapping
    ours, eager, cache, token = decoder("cuda", 1024, 3, 8, 300)
    step, graph, side = torch.compile(ours, backend="flydsl"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    positions = [layer.cumulative_length for layer in cache.layers]
    assert_near(first := step(token), eager(token))
    differences, other = (
        torch.zeros((), dtype=torch.int64, device="cuda"),
        torch.randn(2048, 2048, device="cuda").half(),
    )

    def again():
        torch._foreach_sub_(positions, 1)
        differences.add_((step(token).view(torch.int16) != first.view(torch.int16)).sum())

    again()
    with torch.cuda.graph(graph):
        again()
    for number in range(20_000):
        if number >= 10_000:
            with torch.cuda.stream(side):
                other @ other if number % 2 else other.clone()
        graph.replay() if number % 100 else again()
    assert differences.item() == 0
