"""Turns the events of one source and type into the rows that the kernels add to their accumulators."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import nan
from typing import Any

from curbcast.features.views.cell_layout import HEADER_COLUMN_COUNT, NO_COLUMN
from curbcast.features.views.cell_store import CellStore
from curbcast.schemas.catalog import EVENT_FIELDS
from curbcast.schemas.definitions.model import DURATION_FIELD, ZONE_FIELD, EventSelection, FeatureDefinitions
from curbcast.schemas.skip_rules import SkipCondition

# Returns the zone of a point, or of a request's origin, which has a point, a zone id or both.
type ZoneResolver = Callable[[float | None, float | None, str | None], str]
type FieldValues = dict[str, Any]

_MAX_CACHED_CONDITION_VALUES = 4096


class RowSchema:
    """The columns after a row's header: `number_fields`, `category_fields`, and the key of each `filtered_selections`.

    That key is NaN in an event that the selection skips.
    """

    def __init__(self, store: CellStore, accumulator_indexes: range) -> None:
        """Lay out the columns of `accumulator_indexes`, and write them to the accumulators' rows in `store`."""
        self.accumulator_indexes = accumulator_indexes
        accumulators = [store.accumulators[index] for index in accumulator_indexes]
        selections = list(dict.fromkeys(accumulator.selection for accumulator in accumulators))
        self.source = selections[0].source
        self.number_fields = sorted({item.field for item in accumulators if item.field and item.field_kind == "number"})
        category_fields = {item.field for item in accumulators if item.field and item.field_kind == "category"}
        self.category_fields = sorted(category_fields | {selection.key for selection in selections if selection.key})
        self.filtered_selections = [selection for selection in selections if selection.skip_rules]
        conditions = [item for selection in selections for rule in selection.skip_rules for item in rule.conditions]
        skip_fields = {path[0] for condition in conditions for path in condition.paths}
        self.field_names = {*self.number_fields, *self.category_fields, *skip_fields}
        columns: list[object] = [*self.number_fields, *self.category_fields, *self.filtered_selections]
        self.column_count = HEADER_COLUMN_COUNT + len(columns)
        column_indexes = {column: index for index, column in enumerate(columns, HEADER_COLUMN_COUNT)}
        for index, accumulator in zip(accumulator_indexes, accumulators, strict=True):
            selection = accumulator.selection
            row = store.accumulator_rows[index]
            row["key_column"] = column_indexes.get(selection if selection.skip_rules else selection.key, NO_COLUMN)
            row["value_column"] = column_indexes.get(accumulator.field, NO_COLUMN)


class FieldReader:
    """Reads the fields of an `Order`, a request's `RideEvent` or a `SourceEvent`, by name."""

    def __init__(
        self, definitions: FeatureDefinitions, source: str, names: Iterable[str | None], resolve_zone: ZoneResolver
    ) -> None:
        """Read at least `names` from the entities of `source`."""
        names = set(names)
        declared_names = {field.name for field in definitions.get_fields(source)}
        self._source = source
        self._attributes = [name for name in EVENT_FIELDS.get(source, ()) if name in names and name != "ts"]
        self._derives_zone = ZONE_FIELD in names - declared_names
        self._resolve_zone = resolve_zone

    def read_fields(self, entity: Any) -> FieldValues:
        """Return the fields of `entity`. A missing one is None or absent."""
        fields = dict(entity.extras) if entity.extras else {}
        for name in self._attributes:
            fields[name] = getattr(entity, name)
        if self._derives_zone:
            if self._source == "orders":
                fields[ZONE_FIELD] = self._resolve_zone(entity.lat, entity.lng, None)
            elif self._source == "trips":
                fields[ZONE_FIELD] = self._resolve_zone(entity.origin_lat, entity.origin_lng, entity.origin_zone)
            elif abs(fields.get("lat", nan)) <= 90 and abs(fields.get("lng", nan)) <= 180:
                fields[ZONE_FIELD] = self._resolve_zone(fields["lat"], fields["lng"], None)
        return fields


class RowPacker:
    """Packs one event at a time as a row of `schema`."""

    def __init__(self, store: CellStore, schema: RowSchema, field_reader: FieldReader) -> None:
        self._schema = schema
        self._codes = store.codes
        self._read_fields = field_reader.read_fields
        self._filters = [(selection.key, _compile_filter(selection)) for selection in schema.filtered_selections]
        self._reads_times = "ts" in schema.field_names or DURATION_FIELD in schema.field_names
        self._has_duration = store.accumulators[schema.accumulator_indexes.start].selection.event is not None
        self._pack_row = struct.Struct(f"{schema.column_count}d").pack

    def pack_event(self, entity: Any, ts: int, started_at_ms: int, weight: int) -> bytes:
        """Return the row of an event of `entity` at `ts`, with `weight`. Its duration is from `started_at_ms`."""
        schema = self._schema
        codes = self._codes
        fields = self._read_fields(entity)
        if self._reads_times:
            fields["ts"] = ts
            if self._has_duration:
                fields[DURATION_FIELD] = (ts - started_at_ms) / 1000
        row: list[float] = [ts, weight, schema.accumulator_indexes.start, schema.accumulator_indexes.stop]
        for name in schema.number_fields:
            value = fields.get(name)
            # A stored order can have a text in a field that has since been declared a number.
            row.append(nan if value is None or type(value) is str else value)
        for name in schema.category_fields:
            row.append(codes[fields.get(name)])
        for key, is_skipped in self._filters:
            row.append(nan if is_skipped(fields) else codes[fields.get(key)] if key else 0.0)
        return self._pack_row(*row)


def cache_condition(condition: SkipCondition) -> Callable[[Any], bool]:
    """Return `condition.matches_value` with a cache, since a category's few values repeat."""
    return lru_cache(_MAX_CACHED_CONDITION_VALUES)(condition.matches_value)


def _compile_filter(selection: EventSelection) -> Callable[[FieldValues], bool]:
    """Return a function that tells whether `selection` skips the event with the given fields."""
    rules = [
        [([path[0] for path in condition.paths], cache_condition(condition)) for condition in rule.conditions]
        for rule in selection.skip_rules
    ]

    def is_skipped(fields: FieldValues) -> bool:
        for conditions in rules:
            for names, matches_value in conditions:
                if not matches_value(_get_first_value(fields, names)):
                    break
            else:
                return True
        return False

    return is_skipped


def _get_first_value(fields: FieldValues, names: Sequence[str]) -> object:
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None
