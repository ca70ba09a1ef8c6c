"""Members, helpers, printing and pictures."""

from xml.etree import ElementTree

import pytest

import flydsl.expr as fx
from flydsl import ArgumentError
from flydsl.errors import BoundsError

L = fx.make_layout
NESTED = L((4, (2, 3)), (1, (4, 8)))
SWIZZLED = fx.make_composed_layout(fx.static(fx.SwizzleType.get(3, 3, 3)), L((8, 64), (64, 1)))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (NESTED, "Layout<(4,(2,3)):(1,(4,8))>"),
        (L(8, 1), "Layout<8:1>"),
        (L(fx.make_shape(8), fx.make_stride(1)), "Layout<(8):(1)>"),
        (fx.make_coord(None, 3), "IntTuple<(*,3)>"),
        (fx.make_tile(4, None, L(2, 3)), "Tile<[4|*|2:3]>"),
        (fx.TileType.get([2, (3, 4)]), "Tile<[2|[3|4]]>"),
        (fx.make_identity_layout((4, 8)), "Layout<(4,8):(1E0,1E1)>"),
        (L((4, 8), (fx.E(0, 1), fx.Basis(2, 1))), "Layout<(4,8):(1E0E1,2E1)>"),
        (SWIZZLED, "ComposedLayout<S<3,3,3> o 0 o (8,64):(64,1)>"),
    ],
)
def test_printing(value, text):
    assert str(value) == text


def test_an_integer_tuple_is_also_a_python_value():
    value = fx.make_int_tuple([2, [fx.Int32(3), 4]])
    assert value == value.unpack() == value.to_py_value() == fx.IntTupleType.get((2, (3, 4)))
    assert (value.rank, value.depth, value.is_leaf, value.is_static) == (2, 2, False, True)
    leaf = value[1, 0]
    assert isinstance(leaf, fx.IntTuple) and leaf.is_leaf and leaf + 1 == 4
    assert leaf.get_static_leaf_int == fx.get_scalar(leaf) == fx.get_scalar(3) == fx.get(value, [1, 0]) == 3
    assert (fx.has_none(value), fx.has_none((1, (None,)))) == (False, True)


def test_members_of_layouts():
    assert (NESTED.rank, NESTED.depth, NESTED.is_leaf, NESTED[1, 1].is_leaf) == (2, 2, False, True)
    assert NESTED.is_static and NESTED.is_static_shape and NESTED.is_static_stride
    assert (fx.get_shape(NESTED), fx.get_stride(NESTED)) == ((4, (2, 3)), (1, (4, 8)))
    assert (fx.get_leaves(NESTED.shape), fx.get_leaves(NESTED, dynamic_only=True)) == ((4, 2, 3), ())
    assert NESTED(1, (1, 2)) == NESTED(1, 5) == NESTED(21) == 21
    assert NESTED(None, (1, None)) == L((4, 3), (1, 8))
    assert (NESTED.get_hier_coord(21), NESTED.get_1d_coord(21)) == ((1, (1, 2)), 21)
    assert NESTED.get_flat_coord(21) == fx.get_flat_coord(21, NESTED) == (1, 1, 2)
    assert fx.append(L(4, 1), L(1, 0), n=3) == L((4, 1, 1), (1, 0, 0))
    assert (fx.prepend((2, 3), 1, n=4), fx.group((2, 3, 4), 1, -1)) == ((1, 1, 2, 3), (2, (3, 4)))
    assert (fx.slice((2, (3, 4)), (0, None)), fx.dice((2, (3, 4)), (0, None))) == ((3, 4), 2)


def test_members_of_composed_layouts():
    swizzle, row = SWIZZLED.inner, SWIZZLED(1, None)
    assert (swizzle.mask, swizzle.base, swizzle.shift, SWIZZLED.shape, SWIZZLED(1, 0)) == (3, 3, 3, (8, 64), 72)
    assert (fx.composed_get_inner(row), fx.composed_get_offset(row), fx.composed_get_outer(row)) == (swizzle, 64, L(64))
    assert SWIZZLED[0] == fx.ComposedLayoutType.get(swizzle, 0, L(8, 64)) == fx.composition(swizzle, L(8, 64))
    assert fx.tile_to_shape(SWIZZLED, (16, 64), (0, 1))(9, 0) == 512 + 72
    assert fx.make_composed_layout(L((2, 3), (3, 1)), 1, L(3, 2))(1) == 4


def test_basis_strides_give_coordinates():
    identity = fx.make_identity_layout((4, (2, 3)))
    assert identity(21) == fx.idx2crd((1, (1, 2)), identity) == (1, (1, 2))
    assert (fx.coshape(identity), fx.coprofile(identity), fx.cosize(identity)) == ((4, (2, 3)), (0, (0, 0)), 24)
    assert (fx.coshape(NESTED), fx.coprofile(NESTED)) == (24, 0)
    assert fx.composition(L((4, 6), (10, 1)), L((3, 2), (fx.E(1) * 2, fx.E(0)))) == L((3, 2), (2, 10))


def test_a_coordinate_keeps_counting_past_a_mode_of_extent_one():
    tile = fx.local_tile(fx.make_view((0, 0), fx.make_identity_layout((1, 8))), (4, 4), (0, 1))
    assert tile[3, 2] == (3, 6)


@pytest.mark.parametrize(
    ("operation", "lhs", "rhs", "result"),
    [
        (fx.int_tuple_add, (1, (2, 3)), (10, (20, 30)), (11, (22, 33))),
        (fx.add_offset, (1, 2), (10, 20), (11, 22)),
        (fx.int_tuple_sub, (5, 7), (1, 2), (4, 5)),
        (fx.int_tuple_mul, (2, (3, 4)), 2, (4, (6, 8))),
        (fx.int_tuple_div, (7, 9), (2, 3), (3, 3)),
        (fx.int_tuple_mod, (7, 9), (2, 3), (1, 0)),
        (fx.int_tuple_product_like, ((2, 3), (4, (5, 6))), (0, (0, 0)), (6, (4, 30))),
        (fx.ceil_div, (7, 9, 5), (2, 3), (4, 3, 5)),
        (fx.shape_div, (2, 6, 5), 4, (1, 3, 5)),
        (fx.elem_less, (1, (2, 3)), (2, (3, 4)), True),
        (fx.elem_less, (1, 3), (2, 3), False),
        (fx.equal, (1, 3), (1, 3), True),
        (fx.equal, (1, 3), (1, 4), False),
    ],
)
def test_arithmetic_on_tuples(operation, lhs, rhs, result):
    assert operation(lhs, rhs) == result


def test_products_of_tuples():
    assert (fx.int_tuple_product((2, (3, 4))), fx.int_tuple_product_each((2, (3, 4)))) == (24, (2, 12))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: L((4, 8), 1), ArgumentError, "stride: 1 does not have"),
        (lambda: L(-1, 1), ArgumentError, "extent -1"),
        (lambda: L(2.5, 1), ArgumentError, "shape: .*2.5"),
        (lambda: NESTED[2], BoundsError, "mode: 2 is out of range"),
        (lambda: NESTED(1, 2, 3), ArgumentError, "has rank 3, but .* has rank 2"),
        (lambda: fx.take(NESTED, 1, 5), BoundsError, r"\[1, 5\)"),
        (lambda: fx.logical_divide(NESTED, 0), ArgumentError, "not positive"),
        (lambda: fx.coalesce((4, 8)), ArgumentError, "expected a layout"),
        (lambda: fx.shape_div(6, 4), ArgumentError, "neither"),
        (lambda: fx.make_layout_tv(L(4, 2), L(1)), ArgumentError, "thr_layout"),
        (lambda: SWIZZLED.stride, ArgumentError, "no strides"),
        (lambda: fx.SwizzleType.get(1, 0, 0), ArgumentError, "shift of 0"),
    ],
)
def test_mistakes_raise_at_the_users_line(mistake, error, message):
    with pytest.raises(error, match=rf"test_names.py:\d+: .*{message}"):
        mistake()


def cells(drawn):
    groups = ElementTree.fromstring(drawn._repr_svg_()).iterfind("{*}g")
    return {
        (int(g.get("data-row")), int(g.get("data-column"))): [t.text for t in g.iterfind("{*}text")] for g in groups
    }


def test_layouts_draw_their_offsets():
    assert cells(L((2, 3), (3, 1))) == {(i, j): [str(3 * i + j)] for i in range(2) for j in range(3)}
    assert cells(L(3, 2)) == {(0, 0): ["0"], (0, 1): ["2"], (0, 2): ["4"]}
    assert cells(SWIZZLED)[1, 0] == ["72"]
    assert cells(fx.make_identity_layout((2, 2)))[1, 1] == ["(1,1)"]
    assert L((1000, 1000))._repr_svg_() is None


def test_a_tiled_copy_draws_who_owns_each_position():
    tiled = fx.make_tiled_copy_tv(fx.make_copy_atom(fx.UniversalCopy64b(), 32), L((2, 3), (3, 1)), L((1, 2)))
    assert cells(tiled) == {(i, j): [f"T{3 * i + j // 2}", f"V{j % 2}"] for i in range(2) for j in range(6)}
