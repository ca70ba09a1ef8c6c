"""Models that others wrote, at small random configurations, against eager mode in outputs and gradients."""

import copy

import pytest
import torch

import flydsl.torch
from benchmarks import mixtures

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}


def text(device):
    tokens = torch.randint(1, 61, (2, 9), device=device)
    padding = torch.ones_like(tokens)
    padding[1, 6:] = 0
    return {"input_ids": tokens, "attention_mask": padding, "labels": tokens.masked_fill(padding == 0, -100)}


def pictures(device):
    return {"pixel_values": torch.randn(3, 3, 24, 24, device=device), "labels": torch.tensor([0, 4, 2], device=device)}


def gpt2(layers=2):
    sizes = {"vocab_size": 61, "n_positions": 16, "n_embd": 32, "n_layer": layers, "n_head": 4}
    rest = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rest, use_cache=False))
    model.loss_type = "ForCausalLM"  # else it logs a warning, which Dynamo cannot trace
    return model, text


def bert():
    config = transformers.BertConfig(**SMALL, vocab_size=61, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return transformers.BertForMaskedLM(config), text


def llama():
    config = transformers.LlamaConfig(**SMALL, vocab_size=61, num_key_value_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config), text


def mixtral():
    return mixtures.make_model("mixtral", tiny=True, use_cache=False), text


def vit():
    config = transformers.ViTConfig(**SMALL, image_size=24, patch_size=8, num_labels=5)
    return transformers.ViTForImageClassification(config), pictures


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic", "num_labels": 5}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)), pictures


def compiled(model):
    return torch.compile(model, backend="flydsl", fullgraph=True, dynamic=False, options={"fallback": False})


def step(run, model, inputs):
    result = run(**inputs)
    result.loss.backward()
    gradients = {f"gradient of {name}": weight.grad for name, weight in model.named_parameters()}
    return {"loss": result.loss, "logits": result.logits, **gradients, **dict(model.named_buffers())}


@pytest.mark.parametrize("make", [gpt2, bert, llama, vit, resnet])
def test_outputs_gradients_and_buffers(make, machine):
    model, make_inputs = make()
    model, inputs = model.to(machine).train(), make_inputs(machine)
    twin = copy.deepcopy(model)
    ours, eager = step(compiled(model), model, inputs), step(twin, twin, inputs)
    for name, expected in eager.items():
        # The floor is for gradients that are zero but for rounding, such as that of the keys' bias.
        tolerance = 1e-8 + 2e-5 * float(expected.detach().abs().max())
        torch.testing.assert_close(ours[name], expected, rtol=0, atol=tolerance, msg=lambda text, at=name: at + text)


def test_decoding_updates_a_static_cache_in_place(machine):
    model = llama()[0].to(machine).eval()
    tokens = torch.randint(61, (2, 6), device=machine)
    cache, decode = transformers.StaticCache(config=model.config, max_cache_len=8), compiled(model)
    with torch.no_grad(), flydsl.torch.record() as report:
        model(tokens[:, :4], past_key_values=cache, use_cache=True)
        steps = [decode(tokens[:, k : k + 1].clone(), past_key_values=cache, use_cache=True).logits for k in (4, 5)]
        torch.testing.assert_close(torch.cat(steps, 1), model(tokens).logits[:, 4:], rtol=1e-4, atol=1e-6)
    written = [output.into.shape for program in report.programs for output in program.function.outputs if output.into]
    assert written.count((2, 2, 8, 8)) == 4


def test_equal_layers_share_their_programs(without_kernels):
    counts = []
    for layers in (4, 7):
        torch._dynamo.reset()
        model, inputs = gpt2(layers)[0].eval(), text("cpu")
        with torch.no_grad(), flydsl.torch.record() as report:
            torch.testing.assert_close(compiled(model)(**inputs).logits, model(**inputs).logits)
        counts.append(sum(len(program.function.nodes) for program in report.programs))
    assert counts[0] == counts[1]


grouped_on_cpu = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="on a CPU, transformers then takes a loop of its own that cannot be traced"
)


@grouped_on_cpu
def test_a_mixture_of_experts_is_trained(without_kernels):
    test_outputs_gradients_and_buffers(mixtral, "cpu")


@grouped_on_cpu
def test_a_mixture_of_experts_samples_its_likeliest_tokens(without_kernels):
    model = mixtures.make_model("qwen_moe", tiny=True, initializer_range=0.5).bfloat16().eval()
    sample = mixtures.sampler()

    def next_tokens(tokens):
        logits = model(tokens, use_cache=False, logits_to_keep=1).logits
        return logits, sample(tokens, logits.expand(200, -1, -1))

    tokens = torch.randint(61, (1, 3))
    with torch.no_grad():
        (logits, drawn), (expected, _) = compiled(next_tokens)(tokens), next_tokens(tokens)
    assert (logits - expected).norm() < 0.05 * expected.norm()
    chances = (logits.flatten().float() / mixtures.TEMPERATURE).softmax(0)
    likelier = (chances * (chances > chances[drawn])).sum(1)
    assert len(drawn.unique()) > 1
    assert likelier.max() < mixtures.TOP_P
