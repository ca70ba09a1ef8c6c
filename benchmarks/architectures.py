"""Architectures from `timm` and `transformers` for `benchmarks.models`, at their published sizes and random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# The name in timm, and the batch.
_TIMM = {
    "vit": ("vit_base_patch16_224", 64),
    "swin": ("swin_tiny_patch4_window7_224", 64),
    "mixer": ("mixer_b16_224", 64),
    "efficientnet": ("efficientnet_b0", 128),
    "mobilenet": ("mobilenetv3_large_100", 128),
    "regnet": ("regnety_016", 128),
}


class Hidden(nn.Module):
    """A transformer's last hidden state. It stays in inference mode, where nothing is dropped at random."""

    def __init__(self, model: nn.Module, arguments: Callable[[Tensor], dict[str, Any]] = lambda x: {}) -> None:
        super().__init__()
        self.model, self.arguments = model.eval(), arguments

    def train(self, mode: bool = True) -> Hidden:
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, **self.arguments(x)).last_hidden_state


def _transformer(name: str) -> tuple[nn.Module, Tensor]:
    import transformers as hf

    if name == "bert":
        return Hidden(hf.BertModel(hf.BertConfig(), add_pooling_layer=False)), torch.randint(30000, (32, 384))
    if name == "t5":
        model = Hidden(hf.T5Model(hf.T5Config()), lambda x: {"decoder_input_ids": x[:, :128], "use_cache": False})
        return model, torch.randint(30000, (32, 512))
    if name == "whisper":
        return Hidden(hf.WhisperModel(hf.WhisperConfig()).encoder), torch.randn(16, 80, 3000)
    return Hidden(hf.Wav2Vec2Model(hf.Wav2Vec2Config(mask_time_prob=0))), torch.randn(16, 80000)


def make(name: str, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """The model and its input, with values that bfloat16 holds."""
    if name in _TIMM:
        import timm

        model, x = timm.create_model(_TIMM[name][0], drop_path_rate=0.0), torch.randn(_TIMM[name][1], 3, 224, 224)
    else:
        model, x = _transformer(name)
    return model.bfloat16().to(dtype), x.bfloat16().to(dtype) if x.is_floating_point() else x
