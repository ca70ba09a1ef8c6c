"""What only a GPU can show: whole kernels past 2**32 elements, and a scan's scratch memory under replay and streams."""

import math

import pytest

import flydsl.graph as fg
from flydsl import schedule as plans
from tests.support.graphs import pinned, run

pytestmark = pytest.mark.gpu
SIZE = 2**32 + 2**20
PIECE = 2**27  # PyTorch's side works in pieces, so that its own indices and memory stay small


@pytest.fixture
def torch(device):
    import torch

    torch.manual_seed(0)
    yield torch
    torch.cuda.empty_cache()


@pytest.fixture
def huge(torch):
    if torch.cuda.mem_get_info()[0] < 6 * SIZE:
        pytest.skip("needs 24 GiB of free GPU memory")
    x = torch.empty(SIZE, dtype=torch.int8, device="cuda")
    for piece in x.split(PIECE):
        piece.random_(-100, 100)
    return x


def test_the_last_of_many_elements_counts(torch, target, huge):
    x = huge[: 2**32 + 8].zero_()
    x[-1] = 1
    total, place = fg.jit(lambda x: (fg.sum(x), fg.argmax(x)))(x)
    assert (total.item(), place.item()) == (1, 2**32 + 7)


@pytest.mark.parametrize("record", [None, plans.Generic()], ids=["default", "Generic"])
def test_elementwise_with_positions(torch, target, huge, record):
    def fn(x):
        return x + (fg.arange(SIZE) % 251).to(fg.int8)

    _, result = run(fn, huge, target=target, schedule=record and pinned(record))
    for start, x, y in zip(range(0, SIZE, PIECE), huge.split(PIECE), result.split(PIECE), strict=True):
        assert torch.equal(y, x + (torch.arange(start, start + len(x), device="cuda") % 251).to(torch.int8))


def test_a_transpose(torch, target, huge):
    x = huge.view(-1, 2**14)
    result = fg.jit(lambda x: x.T + 1)(x)
    for rows, columns in zip(x.split(2**13), result.split(2**13, 1), strict=True):
        assert torch.equal(columns, rows.T + 1)


def test_rows_and_columns(torch, target, huge):
    x = huge.view(-1, 2**12)
    centred = fg.jit(lambda x: x - fg.max(x, 1, keepdims=True))(x)
    for rows, result in zip(x.split(2**15), centred.split(2**15), strict=True):
        assert torch.equal(result, rows - rows.amax(1, keepdim=True))
    assert torch.equal(fg.jit(lambda x: fg.sum(x, 0))(x), sum(rows.sum(0) for rows in x.split(2**15)))


def test_one_scan(torch, target, huge):
    result, carry = fg.jit(lambda x: fg.cumulative_sum(x, dtype=fg.int8))(huge), 0
    for x, y in zip(huge.split(PIECE), result.split(PIECE), strict=True):
        expected = x.cumsum(0) + carry
        assert torch.equal(y, expected.to(torch.int8))
        carry = expected[-1].item()


def test_a_gather_and_a_scatter(torch, target, huge):
    places = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 5, -1]
    index, before = torch.tensor(places, device="cuda"), [huge[k].item() for k in (*places, 5)]
    assert fg.jit(lambda x, index: x[index])(huge, index).tolist() == before[:-1]
    fg.jit(lambda x, index: x.at[index].set(fg.arange(101, 108)), donate="x")(huge, index)
    assert [huge[k].item() for k in (*places, 5)] == [*range(101, 108), before[-1]]


def whole_numbers(torch, *shape):
    """Small enough for every sum of products here to be exact."""
    if torch.cuda.mem_get_info()[0] < 3 * math.prod(shape) + (8 << 30):
        pytest.skip("needs more free GPU memory")
    x = torch.empty(shape, dtype=torch.float16, device="cuda")
    for piece in x.view(-1).split(PIECE):
        piece.random_(-2, 3)
    return x


@pytest.mark.parametrize("record", [None, plans.BlockTile()], ids=["default", "BlockTile"])
def test_a_dot_with_a_tall_operand_and_result(torch, target, record):
    a, b = whole_numbers(torch, SIZE // 128, 128), whole_numbers(torch, 128, 128)
    _, result = run(lambda a, b: a @ b, a, b, target=target, schedule=record and pinned(record))
    for rows, found in zip(a.split(2**20), result.split(2**20), strict=True):
        assert torch.equal(found, rows @ b)


@pytest.mark.parametrize("rows", [2, 128])
def test_a_dot_with_a_wide_second_operand(torch, target, rows):
    a, b = whole_numbers(torch, rows, 256), whole_numbers(torch, 256, SIZE // 256)
    result = fg.jit(lambda a, b: a @ b)(a, b)
    for columns, found in zip(b.split(2**19, 1), result.split(2**19, 1), strict=True):
        assert torch.equal(found, a @ columns.contiguous())


def test_attention_over_many_heads(torch, target):
    x = whole_numbers(torch, SIZE // 2**20, 64, 256, 64).div_(4)
    result = fg.jit(lambda x: fg.flash_attention(x, x, x, causal=True))(x)
    for batch in (0, 2**10, 2**11 - 1, 2**11, 2**12 - 1, 2**12):  # on both sides of 2**31 and 2**32 elements
        wide = x[batch].double()
        expected = torch.nn.functional.scaled_dot_product_attention(wide, wide, wide, is_causal=True)
        torch.testing.assert_close(result[batch].double(), expected, atol=2e-3, rtol=0)


def test_indices_out_of_range_touch_no_other_memory(torch, target):
    memory = torch.arange(300, device="cuda")
    index = torch.tensor([3, 100, -101, 2**32 + 1, -(2**62)], device="cuda")
    clipped = fg.jit(lambda x, index: x.at[index].get(mode="clip"))(memory[100:200], index)
    assert clipped.tolist() == [103, 199, 100, 199, 100]
    fg.jit(lambda x, index: x.at[index].add(1000, mode="drop"), donate="x")(memory[100:200], index)
    assert memory.tolist() == [k + 1000 * (k == 103) for k in range(300)]


def scan_with_scratch(torch, shape):
    x = torch.randint(-99, 99, shape, dtype=torch.int32, device="cuda")
    program = fg.jit(lambda x: fg.cumulative_sum(x, 0, dtype=fg.int32)).compile(x)
    assert program.kernels[0].plan.blocks > 1
    return program, x


SCANNED = pytest.mark.parametrize("shape", [(2**23 + 3,), (40001, 64)], ids=["contiguous", "strided"])


@SCANNED
def test_a_scan_under_graph_replay(torch, target, shape):
    (program, x), graph = scan_with_scratch(torch, shape), torch.cuda.CUDAGraph()
    program(x)
    with torch.cuda.graph(graph):
        once = program(x)
        twice = program(once)
    for _ in range(10):
        x.random_(-99, 99)
        graph.replay()
        assert torch.equal(once, x.cumsum(0).int()) and torch.equal(twice, once.cumsum(0).int())


@SCANNED
def test_a_scan_on_two_streams_at_once(torch, target, shape):
    program, x = scan_with_scratch(torch, shape)
    inputs, streams, results = (x, x * 3 + 1), (torch.cuda.Stream(), torch.cuda.Stream()), []
    torch.cuda.synchronize()
    for turn in range(20):
        for stream, given in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                if turn == 0:
                    torch.cuda._sleep(50_000_000)  # so that both queues are full when they start
                results.append(program(given))
    torch.cuda.synchronize()
    expected = [given.cumsum(0).int() for given in inputs]
    assert all(torch.equal(result, expected[k % 2]) for k, result in enumerate(results))


def test_a_stencil(torch, target):
    x = whole_numbers(torch, SIZE // 2**16, 2**16)
    result = fg.jit(lambda x: x[:-2, 1:-1] + x[2:, 1:-1] - x[1:-1, :-2] - x[1:-1, 2:])(x)
    for row in (0, 2**15 - 2, 2**16 - 2, len(x) - 6):  # on both sides of 2**31 and 2**32 elements
        near = x[row : row + 6]
        assert torch.equal(result[row : row + 4], near[:-2, 1:-1] + near[2:, 1:-1] - near[1:-1, :-2] - near[1:-1, 2:])
