"""Types that can live in memory: scalars, arrays, structs and unions, laid out by C's rules.

Any class can join by defining the classmethods `__dsl_size_of__()`, `__dsl_align_of__()`, `__peek_from_ptr__(ptr)`
and `__poke_into_ptr__(ptr, value)`, whose `ptr` points to bytes.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from flydsl.dsl import arithmetic
from flydsl.dsl.elements import check_alignment, stored_bits, stored_bytes
from flydsl.dsl.layout import cosize
from flydsl.dsl.numeric import NumericMeta, as_numeric_type
from flydsl.dsl.pointer import Pointer, as_offset, loaded_type
from flydsl.dsl.tensor import Tensor, make_view
from flydsl.dsl.typing import VectorAlias, is_constexpr
from flydsl.errors import ArgumentError, BoundsError


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _is_plain(storable: Any) -> bool:
    """Whether it is a scalar or a vector type, which need no hooks."""
    if isinstance(storable, NumericMeta | VectorAlias):
        dtype, count = loaded_type(storable)
        if stored_bits(dtype) * (count or 1) % 8 == 0:
            return True
    elif hasattr(storable, "__dsl_size_of__"):
        return False
    raise ArgumentError(f"{storable!r} cannot be stored; use a scalar of a byte or more, an Array, a struct or a union")


def dsl_size_of(dsl_type: Any) -> int:
    if not _is_plain(dsl_type):
        return dsl_type.__dsl_size_of__()
    dtype, count = loaded_type(dsl_type)
    return stored_bytes(dtype, count or 1)


def dsl_align_of(dsl_type: Any) -> int:
    if not _is_plain(dsl_type):
        return dsl_type.__dsl_align_of__()
    return dsl_size_of(dsl_type) & -dsl_size_of(dsl_type)


def peek_from_ptr(dsl_type: Any, ptr: Pointer) -> Any:
    return ptr.load(dsl_type) if _is_plain(dsl_type) else dsl_type.__peek_from_ptr__(ptr)


def poke_into_ptr(dsl_type: Any, ptr: Pointer, value: Any) -> None:
    if _is_plain(dsl_type):
        ptr.put(dsl_type(value), ptr.alignment)
    else:
        dsl_type.__poke_into_ptr__(ptr, value)


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """`Array[dtype, size]` or `Array[dtype, size, alignment]` is a type. Peeking one gives a handle to its elements."""

    ptr: Pointer

    dtype: ClassVar[Any]
    size: ClassVar[int]
    align: ClassVar[int]
    _types: ClassVar[dict[tuple[Any, int, int], type]] = {}

    def __class_getitem__(cls, parameters: Any) -> Any:
        if not isinstance(parameters, tuple) or len(parameters) not in (2, 3):
            raise ArgumentError(f"write Array[dtype, size] or Array[dtype, size, alignment], not Array[{parameters}]")
        dtype, size = as_numeric_type(parameters[0]), parameters[1]
        if not isinstance(size, int) or size < 1:
            raise ArgumentError(f"size: {size!r} is not a positive, static integer")
        align = max([stored_bytes(dtype), *map(check_alignment, parameters[2:])])
        fields = {"dtype": dtype, "size": int(size), "align": align}
        return cls._types.setdefault((dtype, size, align), type(f"Array[{dtype}, {size}, {align}]", (Array,), fields))

    @classmethod
    def __dsl_size_of__(cls) -> int:
        if cls is Array:
            raise ArgumentError("Array needs its parameters: Array[dtype, size]")
        return stored_bytes(cls.dtype, cls.size)

    @classmethod
    def __dsl_align_of__(cls) -> int:
        return cls.align

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Self:
        return cls(ptr.recast(cls.dtype))

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: Any) -> None:
        elements = list(value)
        if len(elements) != cls.size:
            raise ArgumentError(f"value: it has {len(elements)} elements, but {cls.__name__} has {cls.size}")
        for index, element in enumerate(elements):
            cls.__peek_from_ptr__(ptr)[index] = element

    def _at(self, index: Any) -> Pointer:
        offset = as_offset(index)
        if type(offset) is int and not 0 <= offset < self.size:
            raise BoundsError(f"index: {offset} is outside {type(self).__name__}")
        return self.ptr + offset

    def __getitem__(self, index: Any) -> Any:
        return self._at(index).load()

    def __setitem__(self, index: Any, value: Any) -> None:
        self._at(index).store(value)

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(self.size))

    def view(self, layout: Any) -> Tensor:
        tensor = make_view(self.ptr, layout)
        if layout.is_static and cosize(layout) > self.size:
            raise BoundsError(f"layout: {layout} spans {cosize(layout)} elements, more than {type(self).__name__} has")
        return tensor


@dataclasses.dataclass(frozen=True)
class Align:
    """`Align[T, bytes]` is stored as T, at a multiple of `bytes`."""

    inner: Any
    alignment: int

    def __class_getitem__(cls, parameters: Any) -> Align:
        if not isinstance(parameters, tuple) or len(parameters) != 2:
            raise ArgumentError(f"write Align[type, bytes], not Align[{parameters}]")
        return cls(parameters[0], max(check_alignment(parameters[1], "bytes"), dsl_align_of(parameters[0])))

    def __dsl_size_of__(self) -> int:
        return dsl_size_of(self.inner)

    def __dsl_align_of__(self) -> int:
        return self.alignment

    def __peek_from_ptr__(self, ptr: Pointer) -> Any:
        return peek_from_ptr(self.inner, ptr)

    def __poke_into_ptr__(self, ptr: Pointer, value: Any) -> None:
        poke_into_ptr(self.inner, ptr, value)


def _unaligned(storable: Any) -> Any:
    return _unaligned(storable.inner) if isinstance(storable, Align) else storable


class _Record:
    _fields: ClassVar[dict[str, Any]]

    def __class_getitem__(cls, entries: Any) -> Any:
        entries = entries if isinstance(entries, tuple) else (entries,)
        fields = dict(
            (entry.start, entry.stop) if isinstance(entry, slice) else (f"_{place}", entry)
            for place, entry in enumerate(entries)
        )
        if len(fields) != len(entries) or not all(isinstance(name, str) and name.isidentifier() for name in fields):
            raise ArgumentError(f'write {cls.__name__}["name": type, ...] with distinct names, not {entries}')
        return _define(cls, type(cls.__name__, (), {}), fields)

    @classmethod
    def _offsets(cls) -> dict[str, int]:
        raise NotImplementedError

    @classmethod
    def __dsl_size_of__(cls) -> int:
        ends = (offset + dsl_size_of(cls._fields[name]) for name, offset in cls._offsets().items())
        return round_up(max(ends, default=0), cls.__dsl_align_of__())

    @classmethod
    def __dsl_align_of__(cls) -> int:
        return max((dsl_align_of(cls._fields[name]) for name in cls._offsets()), default=1)


class Struct(_Record):
    """`Struct["a": T, ...]` is a type whose values are frozen records. `@struct` makes one from a class."""

    def __post_init__(self) -> None:
        for name, declared in self._fields.items():
            kind, value = _unaligned(declared), getattr(self, name)
            if isinstance(kind, NumericMeta | VectorAlias) and kind.width:
                object.__setattr__(self, name, kind(value))
            elif is_constexpr(kind):
                if arithmetic.is_operand(value) and not arithmetic.as_operand(value).is_static():
                    raise ArgumentError(f"{name}: the field is a Constexpr, but {value!r} is known only at run time")
            elif isinstance(kind, type) and issubclass(kind, Struct) and not isinstance(value, kind):
                raise ArgumentError(f"{name}: expected a {kind.__name__}, but found {value!r}")

    def __cache_signature__(self) -> tuple[Any, ...]:
        """Equal for structs of one type with equal fields."""
        fields = (getattr(self, name) for name in self._fields)
        return type(self), *(field.__cache_signature__() if isinstance(field, Struct) else field for field in fields)

    def replace(self, **fields: Any) -> Self:
        if unknown := fields.keys() - self._fields.keys():
            raise ArgumentError(f"{min(unknown)}: {type(self).__name__} has only {', '.join(self._fields)}")
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    @classmethod
    def _offsets(cls) -> dict[str, int]:
        offsets, end = {}, 0
        for name, kind in cls._fields.items():
            if not is_constexpr(kind):  # which has no bytes
                offsets[name] = round_up(end, dsl_align_of(kind))
                end = offsets[name] + dsl_size_of(kind)
        return offsets

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Self:
        if constants := cls._fields.keys() - cls._offsets().keys():
            raise ArgumentError(f"{min(constants)}: a Constexpr field is not in memory; peek the other fields by name")
        return cls(**{name: peek_from_ptr(cls._fields[name], ptr + at) for name, at in cls._offsets().items()})

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: Any) -> None:
        if list(getattr(value, "_fields", ())) != list(cls._fields):
            raise ArgumentError(f"value: expected a {cls.__name__}, but found {value!r}")
        for name, offset in cls._offsets().items():
            poke_into_ptr(cls._fields[name], ptr + offset, getattr(value, name))


class Union(_Record):
    """`Union["a": T, ...]` is a type whose fields share their bytes. It has storage but no values."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentError(f"the union {type(self).__name__} has no values; allocate it and use one of its fields")

    @classmethod
    def _offsets(cls) -> dict[str, int]:
        return dict.fromkeys(cls._fields, 0)

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Storage:
        """Which field to read is the caller's choice, so this reads nothing."""
        return Storage(cls, ptr)

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: Any) -> None:
        raise ArgumentError(f"poke one of the fields of the union {cls.__name__}: {', '.join(cls._fields)}")


def _define(kind: type[_Record], declared: type, fields: Mapping[str, Any]) -> Any:
    if reserved := fields.keys() & {"peek", "poke", "replace"}:
        raise ArgumentError(f"{min(reserved)}: a field cannot have the name of a method of structs or their storage")
    names = {"__module__": declared.__module__, "__qualname__": declared.__qualname__, "__doc__": declared.__doc__}
    record = type(declared.__name__, (declared, kind), {**names, "__annotations__": fields, "_fields": fields})
    return dataclasses.dataclass(frozen=True, eq=False)(record) if kind is Struct else record


def _annotations(declared: type) -> dict[str, Any]:
    # Postponed annotations may name the local variables of the function in which the class stands.
    caller = sys._getframe(2)
    return inspect.get_annotations(declared, globals=caller.f_globals, locals=dict(caller.f_locals), eval_str=True)


def struct(cls: type) -> Any:
    """Makes a struct type whose fields are the class's annotations."""
    return _define(Struct, cls, _annotations(cls))


def union(cls: type) -> Any:
    """Makes a union type whose fields are the class's annotations."""
    return _define(Union, cls, _annotations(cls))


@dataclasses.dataclass(eq=False)
class Storage:
    """The place of one value in memory. Each field of a struct or a union is an attribute, itself a `Storage`."""

    _type: Any
    _ptr: Pointer

    def peek(self) -> Any:
        return peek_from_ptr(self._type, self._ptr)

    def poke(self, value: Any) -> None:
        poke_into_ptr(self._type, self._ptr, value)

    def __setattr__(self, name: str, value: Any) -> None:
        """A field may be replaced by the handle that peeking it gives, which stores nothing."""
        if not name.startswith("_") and not isinstance(value, Array | Struct | Storage | Tensor | Pointer):
            raise ArgumentError(f"{name}: assigning stores nothing; use .{name}.poke(value)")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise ArgumentError(f"{name}: a place in memory has the fields of its type, and none can be deleted")

    def __getattr__(self, name: str) -> Storage:
        kind = _unaligned(vars(self).get("_type"))
        if not hasattr(kind, "_offsets") or name not in kind._offsets():
            raise AttributeError(f"the storage of {getattr(kind, '__name__', kind)} has no field {name!r}")
        return Storage(kind._fields[name], self._ptr + kind._offsets()[name])
