"""Continues a sentence with pretrained distilgpt2, and compares each token with eager PyTorch's.

It needs `transformers`, and downloads the model (350 MB) from the Hugging Face hub.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import flydsl.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--prompt", default="The Eiffel Tower stands in the")
parser.add_argument("--tokens", type=int, default=3)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).eval()


def next_logits(tokens, last):
    hidden = model.base_model(tokens, use_cache=False).last_hidden_state
    return model.lm_head(hidden[0, last])[0]


compiled = torch.compile(next_logits, backend="flydsl", fullgraph=True, options={"fallback": False})

# The text fills a buffer of one size, so that it compiles once. Causal attention ignores the places still empty.
prompt = tokenizer(arguments.prompt).input_ids
tokens = torch.tensor([prompt + [0] * arguments.tokens], device=device)
with torch.no_grad(), flydsl.torch.record() as report:
    for position in range(len(prompt), tokens.shape[1]):
        last = torch.tensor([position - 1], device=device)
        ours, eager = compiled(tokens, last), next_logits(tokens, last)
        tokens[0, position] = ours.argmax()
        print(f"{tokenizer.decode(ours.argmax())!r}: the logits differ by at most {(ours - eager).abs().max():.1e}")
        if ours.argmax() != eager.argmax():
            raise SystemExit(f"eager PyTorch chose {tokenizer.decode(eager.argmax())!r}")

print(tokenizer.decode(tokens[0]))
print(f"{len(report.programs)} programs, and {len(report.fallbacks)} operators left to PyTorch")
