"""Hugging Face's GPT-2 (124M) and a 1B Llama, in bfloat16 at random weights, against Inductor.

    python -m benchmarks.models [--models gpt2] [--phases prefill decode] [--jobs 3] [--json results.json]

Each contender has a process and empty caches of its own. They compile side by side, and are then timed one at a time
by the host's clock: both without CUDA graphs, and both with them.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.isolation import JobFailed, Worker

PHASES = ("prefill", "decode", "train", "adamw")  # "train" is the forward and backward passes
MODES = {"plain": None, "graphs": "reduce-overhead"}
BATCHES = {"gpt2": {"prefill": 8, "decode": 8, "train": 8}, "llama": {"prefill": 2, "decode": 8, "train": 2}}
WARM_UP, SAMPLES, CALLS = 4, 7, 5


def make_model(name: str, tiny: bool) -> Any:
    import transformers

    if name == "gpt2":
        sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 61} if tiny else {}
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        model = transformers.GPT2LMHeadModel(config)
    else:
        hidden, inner, layers, heads, words = (32, 48, 1, 4, 61) if tiny else (2048, 8192, 16, 32, 128256)
        config = transformers.LlamaConfig(
            hidden_size=hidden,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            vocab_size=words,
            tie_word_embeddings=True,
        )
        model = transformers.LlamaForCausalLM(config)
    model.loss_type = "ForCausalLM"
    return model


class Case:
    """One phase of one model. `step(wrap)` gives a function that runs it once and returns what is checked."""

    def __init__(self, name: str, phase: str, tiny: bool) -> None:
        import torch

        self.phase, self.gpu = phase, torch.cuda.is_available()
        torch.manual_seed(0)
        with torch.device("cuda" if self.gpu else "cpu"):
            self.model = make_model(name, tiny).to(torch.bfloat16).train(phase == "train")
            length = 8 if tiny else 512 if phase == "decode" else 1024
            self.tokens = torch.randint(self.model.config.vocab_size, (BATCHES[name].get(phase, 1), length))

    def step(self, model: Any, wrap: Callable[..., Any]) -> Callable[[], list[Any]]:
        return getattr(self, f"_{self.phase}")(model, wrap)

    def _prefill(self, model: Any, wrap: Callable[..., Any]) -> Callable[[], list[Any]]:
        import torch

        run = wrap(lambda tokens: model(tokens, use_cache=False, logits_to_keep=1).logits)
        return torch.no_grad()(lambda: [run(self.tokens)])

    def _decode(self, model: Any, wrap: Callable[..., Any]) -> Callable[[], list[Any]]:
        import torch
        from transformers import StaticCache

        cache, token = StaticCache(config=model.config, max_cache_len=self.tokens.shape[1] + 128), self.tokens[:, :1]
        with torch.no_grad():
            model(self.tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        run, token = wrap(lambda last: model(last, past_key_values=cache, use_cache=True).logits), token.clone()
        return torch.no_grad()(lambda: [run(token)])

    def _train(self, model: Any, wrap: Callable[..., Any]) -> Callable[[], list[Any]]:
        loss = wrap(lambda tokens: model(tokens, labels=tokens, use_cache=False).loss)

        def run() -> list[Any]:
            model.zero_grad()
            loss(self.tokens).backward()
            return [weight.grad for weight in model.parameters()]

        return run

    def _adamw(self, model: Any, wrap: Callable[..., Any]) -> Callable[[], list[Any]]:
        import torch

        torch.manual_seed(1)
        weights = list(model.parameters())
        for weight in weights:
            weight.grad = torch.randn_like(weight, dtype=torch.bfloat16).to(weight.dtype)
            torch._dynamo.mark_static_address(weight.grad)
        update = wrap(torch.optim.AdamW(weights, lr=0.01, foreach=True, capturable=self.gpu).step)
        return lambda: update() or weights

    def wait(self) -> None:
        import torch

        if self.gpu:
            torch.cuda.synchronize()

    def errors(self, results: list[Any]) -> tuple[float, float]:
        """Of the first step's results and of eager mode's, relative to eager mode in float32."""
        exact = self.step(copy.deepcopy(self.model).float(), lambda function: function)()
        eager = self.step(copy.deepcopy(self.model), lambda function: function)()
        size = sum(float(x.detach().square().sum()) for x in exact)

        def error(found: list[Any]) -> float:
            pairs = zip(found, exact, strict=True)
            return (sum(float((x.to(y.device) - y).detach().square().sum()) for x, y in pairs) / size) ** 0.5

        return error(results), error(eager)


_prepared: dict[str, Any] = {}  # of the worker process


def prepare(name: str, phase: str, backend: str, modes: list[str], tiny: bool, cache: str) -> dict[str, Any]:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FLYDSL_RUNTIME_CACHE_DIR"):
        os.environ[variable] = os.path.join(cache, variable)
    import torch

    import flydsl.torch

    warnings.simplefilter("ignore", FutureWarning)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    case, found = Case(name, phase, tiny), {}
    _prepared.update(case=case, steps={}, first={})
    for mode in modes:
        # Each mode starts from the same weights. The original waits on the host, so that it is not counted as memory.
        model, device = copy.deepcopy(case.model), case.tokens.device
        case.model.cpu()
        step = case.step(model, lambda f, mode=mode: torch.compile(f, backend=backend, mode=MODES[mode], dynamic=False))
        case.wait()
        start = time.perf_counter()
        with flydsl.torch.record() as report:
            results = step()
        case.wait()
        found.setdefault("compile_seconds", time.perf_counter() - start)
        _prepared["first"][mode] = [x.detach().to("cpu", copy=True) for x in results]
        del results
        if case.gpu:
            torch.cuda.reset_peak_memory_stats()
        for _ in range(WARM_UP):
            torch.compiler.cudagraph_mark_step_begin()
            step()
        found.setdefault("peak_bytes", torch.cuda.max_memory_allocated() if case.gpu else 0)
        found.setdefault("fallbacks", sorted({str(fallback) for fallback in report.fallbacks}))
        found.setdefault("kernels", [f"{k.name}: {k.plan}" for program in report.programs for k in program.kernels])
        _prepared["steps"][mode] = step
        case.model.to(device)
    case.wait()
    return {**found, "skipped_graphs": torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]}


def _milliseconds(case: Case, step: Callable[[], Any]) -> float:
    import torch

    samples = []
    for _ in range(SAMPLES):
        case.wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            torch.compiler.cudagraph_mark_step_begin()
            step()
        case.wait()
        samples.append(1e3 * (time.perf_counter() - start) / CALLS)
    return statistics.median(samples)


def _profile(case: Case, step: Callable[[], Any]) -> list[str]:
    """The kernels that take the most time in one step."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        case.wait()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    return [f"{event.device_time_total:9.0f} us {event.count:4} x {event.key[:100]}" for event in events[:16]]


def measure(profile: bool) -> dict[str, Any]:
    case, steps = _prepared["case"], _prepared.pop("steps")
    found: dict[str, Any] = {"milliseconds": {mode: _milliseconds(case, step) for mode, step in steps.items()}}
    if profile and case.gpu:
        found["profile"] = _profile(case, next(iter(steps.values())))
    steps.clear()
    errors = [case.errors(results) for results in _prepared["first"].values()]
    found["right"] = all(error <= 2 * eager_error for error, eager_error in errors)
    return {**found, "errors": errors}


def _attempt(worker: Worker, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    try:
        return dict(worker.call(function, *arguments, seconds=540))
    except JobFailed as error:
        return {"failed": str(error)}


def compare(cases: list[tuple[str, str]], arguments: argparse.Namespace) -> list[dict[str, Any]]:
    entries = [(name, phase, backend) for name, phase in cases for backend in ("flydsl", *arguments.peers)]
    workers = [Worker() for _ in entries]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, ThreadPoolExecutor(len(entries)) as pool:

        def start(k: int) -> dict[str, Any]:
            return _attempt(workers[k], prepare, *entries[k], arguments.modes, arguments.tiny, f"{caches}/{k}")

        try:
            rows = list(pool.map(start, range(len(entries))))
            for worker, row, entry in zip(workers, rows, entries, strict=True):
                row |= {} if "failed" in row else _attempt(worker, measure, arguments.profile)
                row |= dict(zip(("model", "phase", "backend"), entry, strict=True))
                worker.close()
        finally:
            for worker in workers:
                worker.close()
    return rows


def describe(row: dict[str, Any], ours: dict[str, Any]) -> str:
    title = f"{row['model']:6}{row['phase']:8}{row['backend']:9}"
    if "failed" in row:
        return f"{title}FAILED {row['failed']}"
    against = row is not ours and "failed" not in ours
    parts = [
        f"{mode} {value:.3f} ms" + (f" (flydsl is {value / ours['milliseconds'][mode]:.2f}x)" if against else "")
        for mode, value in row["milliseconds"].items()
    ]
    parts += [f"peak {row['peak_bytes'] / 2**20:.0f} MiB", f"cold compile {row['compile_seconds']:.1f} s"]
    parts.append("error {:.1e} (eager {:.1e})".format(*max(row["errors"])) + ("" if row["right"] else " WRONG"))
    parts += [f"{row['skipped_graphs']} GRAPHS NOT REPLAYED"] if row["skipped_graphs"] else []
    return "\n    ".join([title + ", ".join(parts), *row["fallbacks"], *row.get("profile", ())])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(BATCHES), default=list(BATCHES))
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--peers", nargs="*", choices=["inductor"], default=["inductor"])
    parser.add_argument("--jobs", type=int, default=1, help="how many cases compile at once")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    parser.add_argument("--tiny", action="store_true", help="one small layer, to try the benchmark itself")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    cases, rows = list(itertools.product(arguments.models, arguments.phases)), []
    for first in range(0, len(cases), arguments.jobs):
        for row in compare(cases[first : first + arguments.jobs], arguments):
            rows.append(row)
            print(describe(row, next(each for each in reversed(rows) if each["backend"] == "flydsl")), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))
    return int(any(not row.get("right") or row["fallbacks"] for row in rows if row["backend"] == "flydsl"))


if __name__ == "__main__":
    raise SystemExit(main())
