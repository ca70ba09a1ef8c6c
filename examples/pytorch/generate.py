"""Hugging Face's `generate` with a static cache and compiled steps. It compares the tokens with eager PyTorch's.

It needs `transformers`, and downloads the model (350 MB) from the Hugging Face hub.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import flydsl.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--prompt", default="The Eiffel Tower stands in the")
parser.add_argument("--tokens", type=int, default=4)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float16).to(device).eval()
prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)
options = {"max_new_tokens": arguments.tokens, "do_sample": False, "cache_implementation": "static"}

config = CompileConfig(backend="flydsl", mode="reduce-overhead" if device == "cuda" else None)
config._compile_all_devices = True  # or `generate` compiles only on a GPU
with flydsl.torch.record() as report:
    ours = model.generate(**prompt, **options, compile_config=config)
eager = model.generate(**prompt, **options, disable_compile=True)

print(tokenizer.decode(ours[0]))
print(f"{len(report.programs)} programs, and {len(report.fallbacks)} operators left to PyTorch")
if not report.programs or not torch.equal(ours, eager):
    raise SystemExit(f"eager PyTorch gives: {tokenizer.decode(eager[0])}")
