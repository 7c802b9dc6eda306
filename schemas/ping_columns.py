"""Pings as columns: one structured array, with interned courier ids."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import isnan, nan
from typing import Annotated, Any

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from curbcast.schemas.events import ExtraValues, Ping
from curbcast.schemas.kernels import ArrayType

# A missing `speed_mps` or `accuracy_m` is NaN.
PING_DTYPE = np.dtype(
    [
        ("courier_index", np.int64),
        ("ts", np.int64),
        ("lat", np.float64),
        ("lng", np.float64),
        ("speed_mps", np.float64),
        ("accuracy_m", np.float64),
    ]
)
# The fields that have the same name in `Ping`, in its order.
REQUIRED_PING_FIELDS = ("ts", "lat", "lng")
OPTIONAL_PING_FIELDS = ("speed_mps", "accuracy_m")
# Above the couriers of one worker. A larger fleet only has its ids interned again more often.
MAX_INTERNED_IDS = 250_000
# Every field has 8 bytes, so rows can be viewed as a matrix.
_BUILT_IN_FIELD_COUNT = len(PING_DTYPE.descr)
_NO_EXTRAS = np.empty((0, 0))
_pack_row = struct.Struct("qqdddd").pack

type PingRows = Annotated[NDArray[np.void], ArrayType(PING_DTYPE, is_read_only=True)]
# The name of each extra field, sorted, and whether it is a category.
type ExtraLayout = tuple[tuple[str, bool], ...]


class PingColumns(Struct, frozen=True):
    """Pings in `rows`, whose `courier_index` indexes `courier_ids`.

    Consecutive batches share one `courier_ids` list, which only grows. So a consumer may cache what it derives from an
    index for as long as it receives the same list object.

    `extras[row, column]` is the value of the field `extra_layout[column]`, or NaN if it is missing. The value of a
    category is an index into `categories`. Without extra fields, `extras` has no rows.
    """

    rows: PingRows
    courier_ids: list[str]
    extras: NDArray[np.float64] = _NO_EXTRAS
    extra_layout: ExtraLayout = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def categories(self) -> list[str]:
        """Categories are interned in the list of courier ids, so one list crosses the pipe and keys the caches."""
        return self.courier_ids

    def slice_rows(self, start: int, end: int | None = None) -> PingColumns:
        """Return a view of the pings from index `start` up to `end`."""
        return PingColumns(self.rows[start:end], self.courier_ids, self.extras[start:end], self.extra_layout)

    def take_rows(self, indexes: NDArray[np.integer]) -> PingColumns:
        """Return a copy of the pings at `indexes`."""
        extras = self.extras.take(indexes, axis=0) if self.extra_layout else _NO_EXTRAS
        return PingColumns(self.rows.take(indexes), self.courier_ids, extras, self.extra_layout)

    def select_extras(self, extra_layout: ExtraLayout) -> PingColumns:
        """Return these pings with the fields of `extra_layout`. One that they lack, or have as another type, is NaN."""
        if extra_layout == self.extra_layout:
            return self
        extras = np.full((len(self), len(extra_layout)), nan)
        for column, field in enumerate(extra_layout):
            if field in self.extra_layout:
                extras[:, column] = self.extras[:, self.extra_layout.index(field)]
        return PingColumns(self.rows, self.courier_ids, extras, extra_layout)

    def list_pings(self) -> list[Ping]:
        """Return one object for each row. This is too slow for the engine's usual path."""
        courier_ids = map(self.courier_ids.__getitem__, self.rows["courier_index"].tolist())
        columns = [self.rows[name].tolist() for name in REQUIRED_PING_FIELDS]
        columns += [_list_optional_values(self.rows[name]) for name in OPTIONAL_PING_FIELDS]
        if self.extra_layout:
            columns.append([self._build_extra_values(values) for values in self.extras.tolist()])
        return list(map(Ping, courier_ids, *columns, strict=True))

    def _build_extra_values(self, values: list[float]) -> ExtraValues:
        return tuple(
            (name, self.categories[int(value)] if is_category else value)
            for (name, is_category), value in zip(self.extra_layout, values, strict=True)
            if not isnan(value)
        )


NO_PINGS = PingColumns(np.empty(0, PING_DTYPE), [])


class CourierInterner:
    """Assigns each courier id an index in `courier_ids`, and builds the rows that use those indexes.

    The rows have `dtype`, which includes the fields of `extra_layout`. `unpack_rows` gives their `PingColumns`.
    """

    def __init__(self, extra_layout: ExtraLayout = ()) -> None:
        self.courier_ids: list[str] = []
        self.extra_layout = extra_layout
        self.dtype = build_packed_dtype(len(extra_layout))
        self._indexes: dict[str, int] = {}

    @property
    def is_full(self) -> bool:
        """Whether to continue with a new interner, so that ids which are used only once cannot exhaust the memory."""
        return len(self.courier_ids) > MAX_INTERNED_IDS

    def intern_ids(self, courier_ids: Sequence[str]) -> list[int]:
        """Return the index of each of `courier_ids`, appending those that are new."""
        indexes = self._indexes
        try:
            return list(map(indexes.__getitem__, courier_ids))
        except KeyError:
            return [indexes[key] if key in indexes else self._append_id(key) for key in courier_ids]

    def pack_pings(self, pings: Sequence[Ping], extra_columns: Mapping[str, Sequence[Any]] | None = None) -> PingRows:
        """Return a read-only row for each of `pings`. `extra_columns`, if given, replaces their `extras`."""
        indexes = self._indexes
        try:
            packed_rows = [
                _pack_row(
                    indexes[ping.courier_id],
                    ping.ts,
                    ping.lat,
                    ping.lng,
                    nan if ping.speed_mps is None else ping.speed_mps,
                    nan if ping.accuracy_m is None else ping.accuracy_m,
                )
                for ping in pings
            ]
        except KeyError:
            self.intern_ids([ping.courier_id for ping in pings])
            return self.pack_pings(pings, extra_columns)
        rows = np.frombuffer(b"".join(packed_rows), PING_DTYPE)
        if not self.extra_layout:
            return rows
        if extra_columns is None:
            extra_columns = _list_extra_columns(pings, self.extra_layout)
        return self.append_extras(rows, extra_columns)

    def pack_columns(self, columns: Mapping[str, Sequence[Any]]) -> PingRows:
        """Return the rows of `columns`, which has the values of each built-in and extra field by name."""
        indexes = self.intern_ids(columns["courier_id"])
        values = [columns[name] for name in REQUIRED_PING_FIELDS]
        values += [[nan if value is None else value for value in columns[name]] for name in OPTIONAL_PING_FIELDS]
        rows = np.frombuffer(b"".join(map(_pack_row, indexes, *values, strict=True)), PING_DTYPE)
        return self.append_extras(rows, columns) if self.extra_layout else rows

    def append_extras(self, rows: PingRows, columns: Mapping[str, Sequence[Any]]) -> PingRows:
        """Return `rows` of `PING_DTYPE` as `dtype`. `columns` has each extra field's values, None where missing."""
        values = np.empty((len(rows), _BUILT_IN_FIELD_COUNT + len(self.extra_layout)))
        # Copying the bits of whole rows is several times as fast as copying each field.
        values.view(np.int64)[:, :_BUILT_IN_FIELD_COUNT] = rows.view(np.int64).reshape(-1, _BUILT_IN_FIELD_COUNT)
        for index, (name, is_category) in enumerate(self.extra_layout, _BUILT_IN_FIELD_COUNT):
            values[:, index] = self.intern_categories(columns[name]) if is_category else columns[name]
        return values.reshape(-1).view(self.dtype)

    def intern_categories(self, categories: Sequence[str | None]) -> list[float]:
        """Return the index of each of `categories`, or NaN for None."""
        names = [name for name in dict.fromkeys(categories) if name is not None]
        indexes: dict[str | None, float] = {None: nan}
        indexes.update(zip(names, map(float, self.intern_ids(names)), strict=True))
        return list(map(indexes.__getitem__, categories))

    def convert_rows(self, rows: PingRows, courier_ids: list[str]) -> PingRows:
        """Return `rows`, which index `courier_ids`, with the indexes of this interner."""
        if courier_ids is self.courier_ids:
            return rows
        rows = rows.copy()
        rows["courier_index"] = self.intern_ids([courier_ids[index] for index in rows["courier_index"].tolist()])
        for column, (_, is_category) in enumerate(self.extra_layout):
            if is_category:
                indexes = rows["extras"][:, column].tolist()
                categories = [None if isnan(index) else courier_ids[int(index)] for index in indexes]
                rows["extras"][:, column] = self.intern_categories(categories)
        return rows

    def unpack_rows(self, packed_rows: PingRows) -> PingColumns:
        """Return the columns of `packed_rows`, which this interner built."""
        return unpack_rows(packed_rows, self.courier_ids, self.extra_layout)

    def _append_id(self, courier_id: str) -> int:
        index = self._indexes[courier_id] = len(self.courier_ids)
        self.courier_ids.append(courier_id)
        return index


@cache
def build_packed_dtype(extra_count: int) -> np.dtype[np.void]:
    """Return `PING_DTYPE` followed by `extra_count` values. Readers sort, slice and send pings in this form."""
    return np.dtype([*PING_DTYPE.descr, ("extras", np.float64, (extra_count,))]) if extra_count else PING_DTYPE


def unpack_rows(packed_rows: PingRows, courier_ids: list[str], extra_layout: ExtraLayout) -> PingColumns:
    """Return the columns of `packed_rows`, which an interner with `courier_ids` and `extra_layout` built."""
    if not extra_layout:
        return PingColumns(packed_rows, courier_ids)
    values = packed_rows.view(np.int64).reshape(-1, _BUILT_IN_FIELD_COUNT + len(extra_layout))
    rows = values[:, :_BUILT_IN_FIELD_COUNT].flatten().view(PING_DTYPE)
    return PingColumns(rows, courier_ids, packed_rows["extras"].copy(), extra_layout)


def build_ping_columns(pings: Iterable[Ping]) -> PingColumns:
    """Return `pings` as columns, with the extra fields that they have and a `courier_ids` list of their own."""
    pings = list(pings)
    extra_layout = tuple(sorted({(name, isinstance(value, str)) for ping in pings for name, value in ping.extras}))
    interner = CourierInterner(extra_layout)
    return interner.unpack_rows(interner.pack_pings(pings).copy())


def build_ping_rows(courier_indexes: ArrayLike, columns: Mapping[str, ArrayLike]) -> PingRows:
    """Return the rows of `courier_indexes` and of `columns`, by field name. An optional field may be absent."""
    rows = np.empty(np.shape(courier_indexes), PING_DTYPE)
    rows["courier_index"] = courier_indexes
    for name in REQUIRED_PING_FIELDS:
        rows[name] = columns[name]
    for name in OPTIONAL_PING_FIELDS:
        rows[name] = columns.get(name, nan)
    return rows


def _list_extra_columns(pings: Sequence[Ping], extra_layout: ExtraLayout) -> dict[str, list[Any]]:
    """During a rolling restart, a relayed ping can have a field's other type. That value is missing."""
    records = [dict(ping.extras) for ping in pings]
    return {
        name: [value if isinstance(value := record.get(name), str) == is_category else None for record in records]
        for name, is_category in extra_layout
    }


def _list_optional_values(column: NDArray[np.float64]) -> list[float | None]:
    values: list[float | None] = column.tolist()
    for index in np.flatnonzero(np.isnan(column)).tolist():
        values[index] = None
    return values
