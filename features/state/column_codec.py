"""A lossless encoding of one field's values in many rows. It shrinks what a byte compressor cannot: numbers."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from types import NoneType
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

# A shorter column saves too few bytes for the fixed cost of the numpy calls.
_MIN_PACKED_LENGTH = 32
# Floats of up to eight decimals, such as coordinates and rounded durations, are stored as integers.
_FLOAT_SCALE = 1e8
_MAX_SCALED_FLOAT = 1e7
_MAX_INTEGER = 2**61
# A column's offset is rounded down to a multiple of this many steps.
_OFFSET_STEPS = 1024
_INTEGER_DTYPE = np.dtype("<i8")


class PlainColumn(Struct, array_like=True, tag=0):
    values: list[Any]


class NumberColumn(Struct, array_like=True, tag=1):
    """Each value is `offset + step * n`, divided by `_FLOAT_SCALE` if `is_float`."""

    is_float: bool
    offset: int
    step: int
    # The lowest byte of each `n`, then the next byte of each, up to `byte_count`.
    byte_count: int
    byte_planes: bytearray


class NestedColumn(Struct, array_like=True, tag=2):
    """Sequences of one length, or mappings with `field_names`, as a column for each position."""

    field_names: Sequence[str] | None
    columns: list[EncodedColumn]


class NullableColumn(Struct, array_like=True, tag=3):
    # Ascending.
    null_indexes: list[int]
    other_values: EncodedColumn


type EncodedColumn = PlainColumn | NumberColumn | NestedColumn | NullableColumn


def encode_column(values: Sequence[Any]) -> EncodedColumn:
    """Return the most compact form that `values`, which MessagePack must support, allow."""
    if len(values) < _MIN_PACKED_LENGTH or values.count(values[0]) == len(values):
        return PlainColumn(list(values))
    value_types = set(map(type, values))
    if NoneType in value_types:
        null_indexes = [index for index, value in enumerate(values) if value is None]
        return NullableColumn(null_indexes, encode_column([value for value in values if value is not None]))
    column: EncodedColumn | None = None
    if len(value_types) == 1:
        column = _encode_numbers(values) if value_types <= {int, float} else _encode_nested_values(values)
    return column or PlainColumn(list(values))


def decode_column(column: EncodedColumn) -> list[Any]:
    """Return the values of `column`. A struct has become a sequence or a mapping, as in MessagePack."""
    if isinstance(column, PlainColumn):
        return list(column.values)
    if isinstance(column, NumberColumn):
        return _decode_numbers(column)
    if isinstance(column, NullableColumn):
        values = decode_column(column.other_values)
        for index in column.null_indexes:
            values.insert(index, None)
        return values
    return _join_nested_values(column, map(decode_column, column.columns))


def get_column_values(column: EncodedColumn, indexes: Sequence[int]) -> list[Any]:
    """Return the items of `decode_column(column)` at `indexes`, without decoding the other values."""
    if type(column) is PlainColumn:
        return [column.values[index] for index in indexes]
    if type(column) is NumberColumn:
        byte_planes = column.byte_planes
        value_count = len(byte_planes) // column.byte_count
        integers = [
            int.from_bytes(byte_planes[index::value_count], "little") * column.step + column.offset for index in indexes
        ]
        return [integer / _FLOAT_SCALE for integer in integers] if column.is_float else integers
    if type(column) is NullableColumn:
        null_indexes = set(column.null_indexes)
        other_values = iter(get_column_values(column.other_values, _list_non_null_positions(column, indexes)))
        return [None if index in null_indexes else next(other_values) for index in indexes]
    assert isinstance(column, NestedColumn)
    return _join_nested_values(column, [get_column_values(nested_column, indexes) for nested_column in column.columns])


def delete_column_values(column: EncodedColumn, indexes: Sequence[int]) -> None:
    """Remove the values at the ascending `indexes` from `column`, in place."""
    if type(column) is PlainColumn:
        for index in reversed(indexes):
            del column.values[index]
    elif type(column) is NumberColumn:
        byte_planes = column.byte_planes
        for index in reversed(indexes):
            del byte_planes[index :: len(byte_planes) // column.byte_count]
    elif type(column) is NullableColumn:
        delete_column_values(column.other_values, _list_non_null_positions(column, indexes))
        kept_indexes = sorted(set(column.null_indexes).difference(indexes))
        column.null_indexes = [index - bisect_left(indexes, index) for index in kept_indexes]
    else:
        assert isinstance(column, NestedColumn)
        for nested_column in column.columns:
            delete_column_values(nested_column, indexes)


def _list_non_null_positions(column: NullableColumn, indexes: Sequence[int]) -> list[int]:
    """Return the position in `column.other_values` of each of `indexes` whose value is not null."""
    null_indexes = set(column.null_indexes)
    return [index - bisect_left(column.null_indexes, index) for index in indexes if index not in null_indexes]


def _join_nested_values(column: NestedColumn, nested_values: Iterable[list[Any]]) -> list[Any]:
    """Return values of `column`, given `nested_values`, a list for each of its positions."""
    rows = zip(*nested_values, strict=True)
    if column.field_names is None:
        return list(rows)
    return [dict(zip(column.field_names, row, strict=True)) for row in rows]


def _encode_numbers(values: Sequence[float]) -> NumberColumn | None:
    """Return None unless integers represent `values`, which have one type and are not all equal, exactly."""
    is_float = isinstance(values[0], float)
    numbers = np.array(values)
    limit = _MAX_SCALED_FLOAT if is_float else _MAX_INTEGER
    if not -limit < numbers.min() <= numbers.max() < limit:
        return None
    integers = (np.rint(numbers * _FLOAT_SCALE) if is_float else numbers).astype(_INTEGER_DTYPE)
    if is_float and (integers / _FLOAT_SCALE).tobytes() != numbers.tobytes():
        return None
    offset = int(integers.min())
    integers -= offset
    step = int(np.gcd.reduce(integers))
    integers //= step
    # An offset that is not itself one of the values keeps no exact trace of a row that is deleted later.
    margin = offset // step % _OFFSET_STEPS if step < _MAX_INTEGER // _OFFSET_STEPS**2 else 0
    offset -= margin * step
    integers += margin
    byte_count = (int(integers.max()).bit_length() + 7) // 8
    byte_planes = integers.view(np.uint8).reshape(len(values), -1)[:, :byte_count].T.tobytes()
    return NumberColumn(is_float, offset, step, byte_count, bytearray(byte_planes))


def _decode_numbers(column: NumberColumn) -> list[Any]:
    byte_planes = np.frombuffer(column.byte_planes, np.uint8).reshape(column.byte_count, -1)
    integer_bytes = np.zeros((byte_planes.shape[1], _INTEGER_DTYPE.itemsize), np.uint8)
    integer_bytes[:, : column.byte_count] = byte_planes.T
    integers = integer_bytes.view(_INTEGER_DTYPE).ravel() * column.step + column.offset
    values: list[Any] = (integers / _FLOAT_SCALE if column.is_float else integers).tolist()
    return values


def _encode_nested_values(values: Sequence[Any]) -> NestedColumn | None:
    """Return None unless `values`, which have one type and are not all equal, are containers of one shape."""
    first = values[0]
    field_names = None
    if isinstance(first, Struct) and first.__struct_config__.tag is None:
        field_names = None if first.__struct_config__.array_like else first.__struct_encode_fields__
        values = list(map(astuple, values))
    elif isinstance(first, dict) and set(map(type, first)) == {str} and len(set(map(tuple, values))) == 1:
        field_names = tuple(first)
        values = list(map(dict.values, values))
    elif not isinstance(first, tuple | list) or len(set(map(len, values))) > 1:
        return None
    return NestedColumn(field_names, list(map(encode_column, zip(*values, strict=True))))
