import numpy as np
import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import ArgumentError, KernelFault, TargetError, TraceError
from flydsl.dtypes import as_dtype
from flydsl.expr import gpu
from flydsl.targets import TARGETS
from tests.support.one_kernel import compiled, random, run, traced
from tests.support.targets import ISAS


@pytest.mark.parametrize("static", [True, False])
def test_indices_and_extents(static, target):
    @flyc.kernel
    def record(out):
        (tx, ty, tz), (bx, by, bz) = fx.thread_idx, fx.block_idx
        row = out[bz, by, bx, tz, ty, tx, None]
        facts = [*fx.block_dim, *fx.grid_dim, gpu.thread_id("y"), gpu.block_id("z"), fx.lane_id()]
        for k, fact in enumerate(facts):
            row[k] = fact

    @flyc.jit
    def launch(out, five):
        record(out).launch(grid=[2, 1, 3], block=(8, 5 if static else five, 2))

    out = np.full((3, 1, 2, 2, 5, 8, 9), -1, np.int32)
    launch(out, 5)
    for bz, by, bx, tz, ty, tx in np.ndindex(out.shape[:-1]):
        lane = (tx + 8 * ty + 40 * tz) % TARGETS[target].wave
        assert out[bz, by, bx, tz, ty, tx].tolist() == [8, 5, 2, 2, 1, 3, ty, bz, lane]


def test_static_facts(target):
    def body(out):
        assert fx.known_block_size() == (4, 2, 1)
        assert fx.current_target() is TARGETS[target] and fx.num_warp_threads() == TARGETS[target].wave
        out[fx.thread_idx.x, fx.thread_idx.y] = gpu.smem_space(int=True) + gpu.smem_space()

    out = np.zeros((4, 2), np.int32)
    run(body, out, block=(4, 2))
    assert (out == 3 + fx.AddressSpace.Shared).all()


def shuffle_all_ways(x, out):
    t = fx.thread_idx.x
    value, wave = x[t], fx.num_warp_threads()
    out[0, t] = fx.shuffle_xor(value, 5, wave)
    out[1, t] = fx.shuffle_up(value, 3, 16)
    out[2, t] = fx.shuffle_down(value, 3, 8)
    out[3, t] = fx.shuffle_idx(value, t * 7 % 32, 32)
    out[4, t] = value.shuffle_xor(wave // 2, wave)
    out[5, t] = fx.shuffle_xor(fx.Vector.from_elements([x[0], x[1], x[2], value]), 1, wave)[3]
    out[6, t] = fx.shuffle_xor(fx.Vector.from_elements([x[0], x[1], value]), 2, wave)[2]


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", ["bool", "int8", "float8_e5m2", "bfloat16", "float32", "uint64", "float64"])
def test_shuffles_move_any_type(dtype, target):
    x, t = random(128, dtype), np.arange(128)
    if as_dtype(dtype).bits == 64:
        x = x * x.dtype.type(2**40 + 1)
    out = np.ones((7, 128), x.dtype)
    run(shuffle_all_ways, x, out, block=128)
    up, down = np.where(t % 16 >= 3, t - 3, t), np.where(t % 8 < 5, t + 3, t)
    sources = [t ^ 5, up, down, t // 32 * 32 + t * 7 % 32, t ^ TARGETS[target].wave // 2, t ^ 1, t ^ 2]
    assert out.tobytes() == x[np.array(sources)].tobytes()


@pytest.mark.parametrize("target", ISAS)
def test_thread_operations_compile(target):
    def body(*tensors):
        for x in tensors:
            shuffle_all_ways(x, fx.make_view(fx.get_iter(x), fx.make_layout((7, 64), (64, 1))))
        fx.barrier()
        fx.wave_barrier()
        fx.check(fx.lane_id() < 64, "never")
        fx.printf("{} {}", fx.grid_dim.y, tensors[1][0])

    assert compiled(body, target, "bool", "bfloat16", "float64").image


@pytest.mark.parametrize("barrier", [fx.barrier, fx.wave_barrier])
def test_barriers_order_shared_memory_in_a_loop(barrier, target):
    threads = 128 if barrier is fx.barrier else 32

    def body(out):
        t = value = fx.thread_idx.x
        shared = fx.get_dyn_shared(fx.Int32)
        for _ in range(3):
            shared[t] = value
            barrier()
            value = shared[(t + 23) % threads]
            barrier()
        out[t] = value

    out = np.full(threads, -1, np.int32)
    run(body, out, block=threads, smem=4 * threads)
    np.testing.assert_array_equal(out, (np.arange(threads) + 69) % threads)


@flyc.kernel
def read_the_next_block(out):
    t, shared = fx.thread_idx.x, fx.get_dyn_shared(fx.Int32) + 4
    shared[t] = 100 * fx.block_idx.x + t
    fx.cluster_arrive()
    fx.cluster_wait()
    out[fx.block_idx.x, t] = fx.cluster_map(shared, (fx.cluster_rank() + 1) % 4)[t]
    fx.cluster_arrive()
    fx.cluster_wait()
    fx.cluster_arrive(relaxed=True)
    fx.cluster_wait()


@flyc.jit
def launch_clusters(out):
    read_the_next_block(out).launch(grid=8, block=32, smem=256, cluster=(4, 1, 1))


@pytest.mark.parametrize("target", ["sm_90"])
def test_clusters(target):
    out = np.full((8, 32), -1, np.int32)
    launch_clusters(out)
    np.testing.assert_array_equal(out, 100 * np.array([1, 2, 3, 0, 5, 6, 7, 4])[:, None] + np.arange(32))


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_clusters_are_refused_elsewhere(target):
    with pytest.raises(TargetError, match=f"{target} has no clusters"):
        launch_clusters(np.zeros((8, 32), np.int32))


def test_check_names_its_line(monkeypatch):
    def body(x):
        fx.check(x.load() > 0, "all must be positive")

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    run(body, np.array([1, 2], np.int32))
    with pytest.raises(KernelFault, match="all must be positive") as caught:
        run(body, np.array([1, 0], np.int32))
    assert caught.value.location == (__file__, body.__code__.co_firstlineno + 1)


def test_printf(target, monkeypatch, capfd):
    @flyc.kernel
    def speak(n):
        t = fx.thread_idx.x
        if t == 1:
            fx.printf(
                "{{{}}} 100% {:.2f} {:04x} {} {}", -t, t.to(fx.Float16) / 4, n, fx.Uint32(0) - t, fx.Int64(t) << 40
            )
            fx.printf("{} {} {}", fx.Int32x2([t, 5]), fx.make_layout((n, 2), (1, n)), "text")

    @flyc.jit
    def launch(n):
        fx.printf("host {} {}", n, n * 0.5)
        speak(n).launch(block=2)

    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    launch(255)
    lines = ["host 255 127.500000", f"{{-1}} 100% 0.25 00ff {2**32 - 1} {2**40}", "[1, 5] (255,2):(1,255) text"]
    assert capfd.readouterr().out.splitlines() == lines


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: fx.shuffle_xor(x[0], 1, 64), "wave size of sm_90"),
        (lambda x: fx.shuffle_xor(x[0], 0.5, 32), "integers"),
        (lambda x: gpu.thread_id("w"), "dimension"),
        (lambda x: fx.cluster_map(fx.get_iter(x), 0), "shared memory"),
        (lambda x: fx.printf("{} {}", 1), "for each of the 1 arguments"),
        (lambda x: fx.printf("{:s}", x[0]), "cannot print"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ArgumentError, match=rf"test_threads.py:\d+: .*{message}"):
        traced(mistake, "sm_90", "int32")


def test_thread_facts_need_a_kernel():
    with pytest.raises(TraceError, match=r"only inside a @flyc\.kernel"):
        flyc.jit(lambda: fx.thread_idx.x)()
    with pytest.raises(TraceError, match="current target"):
        fx.num_warp_threads()
