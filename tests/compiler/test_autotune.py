"""`flydsl.autotune`. No test here depends on how long anything takes."""

import numpy as np
import pytest

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.autotune import Config, autotune
from tests.support.device_arrays import from_device, to_device

CONFIGS = [Config(block=32), Config(block=64, waves_per_eu=1), Config(block=128, num_warps=2)]


@flyc.kernel
def accumulate_kernel(x, total, blocks, n, block: fx.Constexpr[int]):
    i = fx.block_idx.x * block + fx.thread_idx.x
    if i < n:
        total[i] = total[i] + x[i]
        blocks[i] = blocks[i] + block


@flyc.jit
def accumulate(x, total, blocks, n: fx.Int32, block: fx.Constexpr[int]):
    accumulate_kernel(x, total, blocks, n, block).launch(grid=fx.ceildiv(n, block), block=block)


def data(n=70):
    return np.arange(n, dtype=np.int32), np.ones(n, np.int32), np.full(n, -1, np.int32), n


def test_without_a_gpu_nothing_is_timed(monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    assert flydsl.autotune is autotune and flydsl.Config is Config
    for default, block in ((None, 32), (CONFIGS[2], 128), (lambda *args: CONFIGS[1], 64)):
        tuned = autotune(CONFIGS, key=["n"], reset_to_zero=["blocks"], default=default)(accumulate)
        x, total, blocks, n = data()
        with pytest.warns(RuntimeWarning, match=rf"was not tuned.*Config\(block={block}"):
            tuned(x, total, blocks, n)
        assert (total == x + 1).all() and (blocks == block - 1).all() and tuned.timings == {}


def test_the_fastest_by_the_users_measure_is_kept_for_each_key(target):
    events = []

    def bench(launch, warmup, rep):
        launch()
        launch()
        return abs(events[-1] - 70) + warmup + rep

    tuned = autotune(
        [*CONFIGS, Config(block=4096), Config(block=70)],
        key=["n"],
        warmup=1,
        rep=2,
        prune_configs_by=lambda configs, named: [config for config in configs if config.kwargs["block"] != named["n"]],
        reset_to_zero=["blocks"],
        restore_value=["total"],
        pre_hook=lambda named: events.append("pre"),
        post_hook=lambda named: events.append(int(named["blocks"][0])),
        do_bench=bench,
    )(accumulate)
    x, total, blocks, n = data()
    tuned(x, total, blocks, n)
    tuned(x, total, blocks, n=n)
    assert tuned.best_config is CONFIGS[1] and list(tuned.timings.values()) == [41, 9, 61]
    assert (total == 2 * x + 1).all() and (blocks == 2 * 64 - 1).all() and events.count("pre") == 6
    tuned(x, total, blocks, 5)
    assert (blocks[:5] == 2 * 64 - 1 + 70).all()


@pytest.mark.emulated
def test_a_search_on_the_gpu_leaves_one_calls_result(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    decorate = autotune(CONFIGS, key=["n"], warmup=1, rep=1, reset_to_zero=["blocks"], restore_value=["total"])
    tuned, (*host, n) = decorate(accumulate), data()
    x, total, blocks = (to_device(device, array) for array in host)
    tuned(x, total, blocks, n)
    assert len(tuned.timings) == 3 and tuned.timings[tuned.best_config] == min(tuned.timings.values()) > 0
    assert (from_device(total) == host[0] + 1).all() and (
        from_device(blocks) == tuned.best_config.kwargs["block"] - 1
    ).all()
    later = decorate(accumulate)
    later(*host, n)
    assert later.best_config is tuned.best_config and later.timings == {} and (host[1] == host[0] + 1).all()


def test_misuse():
    with pytest.raises(flydsl.ArgumentError, match="key: accumulate has no parameter 'size'"):
        autotune(CONFIGS, key=["size"])(accumulate)
    with pytest.raises(flydsl.ArgumentError, match="block: is chosen by autotune"):
        autotune(CONFIGS[:1])(accumulate)(*data(), 64)
    with pytest.raises(flydsl.ArgumentError, match="configs: expected at least one"):
        autotune([])(accumulate)(*data())
