"""Hugging Face's mixtures of experts for `benchmarks.models`: a few layers of Mixtral 8x7B and of Qwen3-30B-A3B."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

BATCHES = {name: {"prefill": 4, "decode": 8, "generate": 8, "train": 4} for name in ("mixtral", "qwen_moe")}
TOP_K, TOP_P, TEMPERATURE = 50, 0.9, 0.7

_TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 61,
}


def make_model(name: str, tiny: bool, **changes: Any) -> Any:
    import transformers

    if name == "mixtral":
        sizes = _TINY | {"intermediate_size": 48} if tiny else {"num_hidden_layers": 2}
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes | changes))
    else:
        small = _TINY | {"moe_intermediate_size": 16, "num_experts": 8, "num_experts_per_tok": 3}
        sizes = small if tiny else {"num_hidden_layers": 4, "head_dim": 128}
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(norm_topk_prob=True, **sizes | changes))
    model.loss_type = "ForCausalLM"
    return model


def sampler() -> Callable[[Any, Any], Any]:
    """A function from tokens and logits to the next token of each row, by the steps that `generate` takes."""
    import transformers as hf

    warpers = hf.TemperatureLogitsWarper(TEMPERATURE), hf.TopKLogitsWarper(TOP_K), hf.TopPLogitsWarper(TOP_P)

    def sample(tokens: Any, logits: Any) -> Any:
        scores = logits[:, -1].float()
        for warper in warpers:
            scores = warper(tokens, scores)
        return scores.softmax(-1).multinomial(1)

    return sample
