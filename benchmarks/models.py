"""Hugging Face's GPT-2 (124M), a 1B Llama and convolutional networks, in bfloat16 at random weights, against Inductor.

    python -m benchmarks.models [--models gpt2] [--phases prefill decode] [--seconds 420] [--json results.json]

The networks are ResNet-50, ConvNeXt-T, DenseNet-121 and a U-Net; a name that ends in `_last` has its channels last.
Ten more come from `timm`, which has to be installed, and from `transformers`.
All these have the phases `infer` and `train`, and run only if `--models` names them.
So do `llama8b`, which only decodes, and `mixtral` and `qwen_moe`, a few layers of two mixtures of experts.
A mixture's decode step also draws its next token, by top-k and top-p.
`generate` is Hugging Face's own loop, with a static cache: a prompt in eager mode, then compiled steps.

Each contender has a process of its own, and starts with empty caches. Those of a round compile side by side, while
the GPU is idle but for Inductor's own trials. Then the cases run one at a time, and their contenders take turns under
the host's clock: both without CUDA graphs, or both with them.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import itertools
import json
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import mixtures
from benchmarks.isolation import JobFailed, Worker

PHASES = ("prefill", "decode", "generate", "train", "adamw", "infer")  # "train" is the forward and backward passes
MODES = {"plain": None, "graphs": "reduce-overhead"}
BATCHES = {
    **mixtures.BATCHES,
    "gpt2": {"prefill": 8, "decode": 8, "generate": 8, "train": 8, "adamw": 1},
    "llama": {"prefill": 2, "decode": 8, "generate": 8, "train": 2, "adamw": 1},
    "llama8b": {"decode": 8},
}
LLAMAS = {"llama": (2048, 8192, 16, 32, 128256), "llama8b": (4096, 14336, 32, 32, 128256)}
NETWORKS = tuple(name + order for name in ("resnet", "convnext", "densenet", "unet") for order in ("", "_last"))
ARCHITECTURES = ("vit", "swin", "mixer", "efficientnet", "mobilenet", "regnet", "bert", "t5", "whisper", "wav2vec2")
WARM_UP, SAMPLES, CALLS = 3, 7, 5
PROMPT, NEW_TOKENS = 512, 128
MOST_ERROR = 0.5  # however far off eager mode is; results that are all zeros have an error of 1
JOB_SECONDS = 300
TIMING_SECONDS = 10  # that compiling leaves for each case of its round, under `--seconds`

Step = Callable[[], list[Any]]  # runs a phase once, and returns what is checked
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Row = dict[str, Any]


class Case(NamedTuple):
    model: str
    phase: str
    mode: str
    batch: int | None = None  # in place of the usual one


def make_model(name: str, tiny: bool) -> Any:
    import transformers

    if name in mixtures.BATCHES:
        return mixtures.make_model(name, tiny)
    if name == "gpt2":
        sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 61} if tiny else {}
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        model = transformers.GPT2LMHeadModel(config)
    else:
        hidden, inner, layers, heads, words = (32, 48, 1, 4, 61) if tiny else LLAMAS[name]
        config = transformers.LlamaConfig(
            hidden_size=hidden,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            vocab_size=words,
            tie_word_embeddings=name == "llama",
        )
        model = transformers.LlamaForCausalLM(config)
    model.loss_type = "ForCausalLM"
    return model


def _prefill(model: Any, tokens: Any, wrap: Wrap) -> Step:
    import torch

    run = wrap(lambda given: model(given, use_cache=False, logits_to_keep=1).logits)
    return torch.no_grad()(lambda: [run(tokens)])


def _decode(model: Any, tokens: Any, wrap: Wrap) -> Step:
    import torch
    from transformers import StaticCache

    cache, token = StaticCache(config=model.config, max_cache_len=tokens.shape[1] + NEW_TOKENS), tokens[:, :1].clone()
    with torch.no_grad():
        model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
    sample = mixtures.sampler() if hasattr(model.config, "num_experts_per_tok") else None

    def step(last: Any) -> tuple[Any, Any]:
        logits = model(last, past_key_values=cache, use_cache=True).logits
        return logits, sample and sample(last, logits)

    run = wrap(step)
    return torch.no_grad()(lambda: [run(token)[0]])


def _generate(model: Any, tokens: Any, wrap: Wrap) -> Step:
    """At random weights, rounding decides which token wins. So one is forced, and the last logits are checked."""
    import torch
    from transformers import CompileConfig

    last, forced = [], tokens[0, :1].clone()

    def force(_: Any, logits: Any) -> Any:
        last[:] = [logits]
        return logits.index_fill(1, forced, math.inf)

    settings = getattr(wrap, "keywords", None)
    options = {"compile_config": CompileConfig(**settings)} if settings else {"disable_compile": True}
    options |= {"max_new_tokens": min(NEW_TOKENS, tokens.shape[1]), "eos_token_id": None, "do_sample": False}

    def run() -> list[Any]:
        mask = torch.ones_like(tokens)
        model.generate(tokens, attention_mask=mask, cache_implementation="static", logits_processor=[force], **options)
        return last

    return run


def _infer(model: Any, images: Any, wrap: Wrap) -> Step:
    import torch

    run = wrap(lambda given: model(given))
    return torch.no_grad()(lambda: [run(images)])


def _train(model: Any, tokens: Any, wrap: Wrap) -> Step:
    def of_images(given: Any) -> Any:
        return model(given).float().square().mean()

    loss = wrap((lambda x: model(x, labels=x, use_cache=False).loss) if hasattr(model, "loss_type") else of_images)
    weights = list(model.parameters())

    def run() -> list[Any]:
        for weight in weights:
            weight.grad = None
        loss(tokens).backward()
        return [weight.grad for weight in weights]

    return run


def _adamw(model: Any, tokens: Any, wrap: Wrap) -> Step:
    import torch

    weights = list(model.parameters())
    for weight in weights:
        weight.grad = torch.randn_like(weight, dtype=torch.bfloat16).to(weight.dtype)
        torch._dynamo.mark_static_address(weight.grad)
    update = wrap(torch.optim.AdamW(weights, lr=0.01, foreach=True, capturable=tokens.is_cuda).step)
    return lambda: update() or weights


_STEPS = dict(zip(PHASES, (_prefill, _decode, _generate, _train, _adamw, _infer), strict=True))


def batch_of(case: Case) -> int:
    return case.batch or BATCHES[case.model][case.phase]


def make_step(case: Case, tiny: bool, wrap: Wrap = lambda function: function, wide: bool = False) -> Step:
    """Always from the same weights and tokens. `wide` runs them in float32."""
    import torch

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        if case.model not in BATCHES:
            from benchmarks import architectures, vision

            dtype, is_ours = torch.float32 if wide else torch.bfloat16, case.model in NETWORKS
            model, images = vision.make(case.model, tiny, dtype) if is_ours else architectures.make(case.model, dtype)
            return _STEPS[case.phase](model.train(case.phase == "train"), images, wrap)
        model = make_model(case.model, tiny).to(torch.bfloat16).train(case.phase == "train")
        length = 8 if tiny else PROMPT if case.phase in ("decode", "generate") else 1024
        tokens = torch.randint(model.config.vocab_size, (batch_of(case), length))
    return _STEPS[case.phase](model.float() if wide else model, tokens, wrap)


# These run in the worker processes, in this order.

_held: dict[str, Any] = {}


def _settle(*, free: bool = False) -> None:
    import torch

    if free:
        gc.collect()
        torch.cuda.empty_cache()
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _repeat(step: Step, count: int) -> list[Any]:
    """Only the last results are kept, as a caller's would be."""
    import torch

    for _ in range(count - 1):
        torch.compiler.cudagraph_mark_step_begin()
        step()
    torch.compiler.cudagraph_mark_step_begin()
    results = step()
    _settle()
    return results


def build(case: Case, backend: str, tiny: bool, cache: str) -> Row:
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FLYDSL_RUNTIME_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = os.path.join(cache, variable)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads would spin on the other contenders' cores
    warnings.simplefilter("ignore", FutureWarning)
    import torch

    import flydsl.torch  # noqa: F401

    step = make_step(
        case, tiny, functools.partial(torch.compile, backend=backend, mode=MODES[case.mode], dynamic=False)
    )
    _held.update(case=case, tiny=tiny, step=step)
    _settle(free=True)
    return {"device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu", "torch": torch.__version__}


def first_call() -> Row:
    import flydsl.torch

    start = time.perf_counter()
    with flydsl.torch.record() as report:
        _repeat(_held["step"], 1)
    seconds = time.perf_counter() - start
    _settle(free=True)
    kernels = [f"{kernel.name}: {kernel.plan}" for program in report.programs for kernel in program.kernels]
    return {"compile_seconds": seconds, "fallbacks": sorted(set(map(str, report.fallbacks))), "kernels": kernels}


def warm_up() -> Row:
    """Its last step is a replay, if there are graphs, and gives the results that are checked."""
    import torch

    if gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    results = _repeat(_held["step"], WARM_UP)
    _held["results"] = [x.detach().to("cpu", copy=True) for x in results]
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    return {"peak_bytes": torch.cuda.max_memory_allocated() if gpu else 0, "skipped_graphs": skipped}


def sample() -> Row:
    from benchmarks.sharing import alone

    calls, samples = 1 if _held["case"].phase == "generate" else CALLS, _held.setdefault("samples", [])
    with alone():
        start = time.perf_counter()
        _repeat(_held["step"], calls)
        samples.append(1e3 * (time.perf_counter() - start) / calls)
    return {"milliseconds": statistics.median(samples), "samples": samples}


def check() -> Row:
    """The error of the results, and eager mode's, relative to eager mode in float32 after as many steps."""
    case, tiny = _held["case"], _held["tiny"]

    def in_eager_mode(wide: bool) -> list[Any]:
        _settle(free=True)
        steps = 1 + WARM_UP if case.phase in ("decode", "adamw") else 1  # the others change nothing
        return [x.detach() for x in _repeat(make_step(case, tiny, wide=wide), steps)]

    exact = in_eager_mode(wide=True)
    size = sum(float(x.square().sum()) for x in exact)

    def error(found: Sequence[Any]) -> float:
        pairs = zip(found, exact, strict=True)
        return math.sqrt(sum(float((x.to(y.device) - y).square().sum()) for x, y in pairs) / size)

    ours, eager = error(_held["results"]), error(in_eager_mode(wide=False))
    exact.clear()
    _settle(free=True)
    return {"error": ours, "eager_error": eager, "right": ours <= min(2 * eager, MOST_ERROR)}


def profile() -> Row:
    """The kernels of one step, the costliest first."""
    import torch

    if not torch.cuda.is_available():
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        _repeat(_held["step"], 1)
    events = sorted(profiler.key_averages(), key=lambda event: -event.device_time_total)
    return {"profile": [f"{event.device_time_total:9.0f} us {event.count:4} x {event.key[:100]}" for event in events]}


class Contender:
    """A backend on a case. Its first failure ends it, and `row` keeps what was found until then."""

    def __init__(self, case: Case, backend: str) -> None:
        self.case, self.backend, self.worker = case, backend, Worker()
        self.row: Row = {**case._asdict(), "backend": backend}

    def do(self, job: Callable[..., Row], deadline: float, *arguments: Any) -> None:
        seconds = min(round(deadline - time.monotonic(), 1), JOB_SECONDS)
        try:
            if "failed" not in self.row:
                if seconds <= 0:
                    raise JobFailed("no time was left")
                self.row |= self.worker.call(job, *arguments, seconds=seconds)
        except JobFailed as error:
            self.row["failed"] = f"{job.__name__}: {error}"
            self.worker.close()


def rounds(cases: Sequence[Case], jobs: int) -> list[list[Case]]:
    """The modes of a case share their caches, so only the first is cold. Optimisers need most memory, and go last."""
    groups: dict[tuple[bool, int], list[Case]] = {}
    for case in cases:
        groups.setdefault((case.phase == "adamw", list(MODES).index(case.mode)), []).append(case)
    return [groups[key][at : at + jobs] for key in sorted(groups) for at in range(0, len(groups[key]), jobs)]


def compare(cases: Sequence[Case], arguments: argparse.Namespace, caches: Path, deadline: float) -> Iterator[list[Row]]:
    """Runs a round, and gives each case's rows as soon as they are complete."""
    fields = [[Contender(case, backend) for backend in ("flydsl", *arguments.peers)] for case in cases]
    everyone = [contender for field in fields for contender in field]
    compiled_by = deadline - TIMING_SECONDS * len(cases)

    def start(contender: Contender) -> None:
        cache = caches / "-".join((*contender.case[:2], str(contender.case.batch), contender.backend))
        contender.row |= {"cold": not cache.exists(), "compiled_beside": len(everyone) - 1}
        cache.mkdir(exist_ok=True)
        contender.do(build, compiled_by, contender.case, contender.backend, arguments.tiny, str(cache))

    with ThreadPoolExecutor(len(everyone)) as pool, contextlib.ExitStack() as workers:
        for contender in everyone:
            workers.callback(contender.worker.close)
        list(pool.map(start, everyone))
        list(pool.map(lambda contender: contender.do(first_call, compiled_by), everyone))
        for field in fields:
            profiled = arguments.profile and field[0].row["cold"]  # the other mode has the same kernels
            for job in (warm_up, *[sample] * SAMPLES, check, *[profile] * profiled):
                for contender in field:
                    contender.do(job, deadline)
            for contender in field:
                contender.worker.close()
            yield [contender.row for contender in field]


def describe(row: Row, ours: Row) -> str:
    """A peer's figures come with their ratio to flydsl's, so that more than 1 is in flydsl's favour."""

    def figure(key: str, form: str, unit: float = 1) -> list[str]:
        if not row.get(key):
            return []
        ratio = f" ({row[key] / ours[key]:.2f}x)" if row is not ours and ours.get(key) else ""
        return [form.format(row[key] / unit) + ratio]

    parts = figure("milliseconds", "{:.3f} ms") + figure("peak_bytes", "peak {:.0f} MiB", 2**20)
    if row["phase"] == "generate" and row.get("milliseconds"):
        tokens = batch_of(Case(*(row[name] for name in Case._fields))) * NEW_TOKENS
        parts.append(f"{1e3 * tokens / row['milliseconds']:,.0f} tokens/s")
    parts += figure("compile_seconds", ("cold" if row["cold"] else "warm") + " compile {:.1f} s")
    if "right" in row:
        parts.append(f"error {row['error']:.1e} (eager {row['eager_error']:.1e})" + " WRONG" * (not row["right"]))
    parts += [f"{row['skipped_graphs']} GRAPHS NOT REPLAYED"] if row.get("skipped_graphs") else []
    parts += [f"FAILED in {row['failed']}"] if "failed" in row else []
    title = f"{row['model']:14}{row['phase']:9}{row['mode']:7}{row['backend']:9}" + f"batch {row['batch']}, " * bool(
        row["batch"]
    )
    return "\n    ".join([title + ", ".join(parts), *row.get("fallbacks", ()), *row.get("profile", ())[:8]])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=[*BATCHES, *NETWORKS, *ARCHITECTURES], default=["gpt2", "llama"])
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    parser.add_argument("--batches", nargs="+", type=int, default=[None], help="for the language models")
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--peers", nargs="*", choices=["inductor"], default=["inductor"])
    jobs = max((os.cpu_count() or 1) * 3 // 8, 1)  # a core for each contender, and some for their helpers
    parser.add_argument("--jobs", type=int, default=jobs, help="the cases in a round, which share the GPU's memory")
    parser.add_argument("--seconds", type=float, default=math.inf, help="ends by then, with the results so far")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    parser.add_argument("--tiny", action="store_true", help="one small layer, to try the benchmark itself")
    parser.add_argument("--json", type=Path, help="is written again after each case")
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs: expected 1 or more")
    if any(batch is not None and batch < 1 for batch in arguments.batches):
        parser.error("--batches: expected 1 or more")
    choices = itertools.product(arguments.phases, arguments.models, arguments.batches, arguments.modes)
    cases = [Case(m, p, mode, batch) for p, m, batch, mode in choices if p in BATCHES.get(m, ("infer", "train"))]
    deadline, rows = time.monotonic() + arguments.seconds, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for group in rounds(cases, arguments.jobs):
            for found in compare(group, arguments, Path(caches), deadline):
                rows += found
                print("\n".join(describe(row, found[0]) for row in found), flush=True)
                if arguments.json:
                    arguments.json.write_text(json.dumps(rows, indent=1))
    return int(any(not row.get("right") or row["fallbacks"] for row in rows if row["backend"] == "flydsl"))


if __name__ == "__main__":
    raise SystemExit(main())
