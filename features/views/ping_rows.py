"""Builds the event rows of a whole batch of pings, column by column."""

from dataclasses import dataclass, field
from functools import reduce
from math import nan

import numpy as np

from curbcast.features.demand.zones import ZoneRegistry
from curbcast.features.views.accumulators import COURIER_FIELD
from curbcast.features.views.categories import CITY_CODE, CategoryCodes
from curbcast.features.views.cell_layout import HEADER_COLUMN_COUNT
from curbcast.features.views.event_rows import RowSchema, cache_condition
from curbcast.schemas.definitions.model import ZONE_FIELD
from curbcast.schemas.kernels import BoolArray, Float64Array, Float64Matrix
from curbcast.schemas.ping_columns import NO_PINGS, OPTIONAL_PING_FIELDS, PingColumns
from curbcast.schemas.skip_rules import SkipCondition
from curbcast.schemas.value_types import parse_number

# A batch's pings and the relayed ones alternate, and each have their own list of interned texts.
_MAX_CACHED_LISTS = 3


@dataclass
class _ListCache:
    """What was derived from one list of interned `texts`: their codes, and the `rows` of the latest `pings`."""

    texts: list[str]
    generation: int
    codes: Float64Array = field(default_factory=lambda: np.empty(0))
    pings: PingColumns = NO_PINGS
    rows: Float64Matrix = field(default_factory=lambda: np.empty((0, 0)))


class PingRowBuilder:
    def __init__(self, schema: RowSchema, codes: CategoryCodes, zones: ZoneRegistry) -> None:
        self._schema = schema
        self._codes = codes
        self._zones = zones
        self._predicates = {
            condition: cache_condition(condition)
            for selection in schema.filtered_selections
            for rule in selection.skip_rules
            for condition in rule.conditions
        }
        # By the id of the list.
        self._caches: dict[int, _ListCache] = {}

    def get_rows(self, pings: PingColumns) -> Float64Matrix:
        """Return a row of the schema for each of `pings`. They are built only at the first call for a batch."""
        cache = self._caches.get(id(pings.categories))
        if cache is None or cache.generation != self._codes.generation:
            if len(self._caches) >= _MAX_CACHED_LISTS:
                self._caches.clear()
            cache = _ListCache(pings.categories, self._codes.generation)
            self._caches[id(pings.categories)] = cache
        if cache.pings is not pings:
            if new_texts := cache.texts[len(cache.codes) :]:
                cache.codes = np.append(cache.codes, list(map(self._codes.__getitem__, new_texts)))
            cache.pings = pings
            cache.rows = self._build_rows(pings, cache.codes)
        return cache.rows

    def _build_rows(self, pings: PingColumns, interned_codes: Float64Array) -> Float64Matrix:
        schema = self._schema
        columns = {name: self._read_column(pings, name, interned_codes) for name in schema.field_names}
        category_names = {COURIER_FIELD, ZONE_FIELD, *(name for name, is_category in pings.extra_layout if is_category)}
        values = [columns[name] for name in (*schema.number_fields, *schema.category_fields)]
        for selection in schema.filtered_selections:
            is_skipped = np.zeros(len(pings), bool)
            for rule in selection.skip_rules:
                matches = [self._match_condition(item, columns, category_names) for item in rule.conditions]
                is_skipped |= reduce(np.logical_and, matches)
            values.append(np.where(is_skipped, nan, columns[selection.key] if selection.key else CITY_CODE))
        rows = np.empty((len(pings), schema.column_count))
        rows[:, 0] = pings.rows["ts"]
        rows[:, 1:HEADER_COLUMN_COUNT] = (1, schema.accumulator_indexes.start, schema.accumulator_indexes.stop)
        for index, column in enumerate(values, HEADER_COLUMN_COUNT):
            rows[:, index] = column
        return rows

    def _read_column(self, pings: PingColumns, name: str, interned_codes: Float64Array) -> Float64Array:
        for index, (extra_name, is_category) in enumerate(pings.extra_layout):
            if extra_name == name:
                column = pings.extras[:, index]
                if is_category:
                    return np.where(np.isnan(column), nan, interned_codes[np.nan_to_num(column).astype(np.intp)])
                return column
        if name == COURIER_FIELD:
            return interned_codes.take(pings.rows["courier_index"])
        if name == ZONE_FIELD:
            zone_ids, indexes = self._zones.resolve_zone_ids(pings.rows["lat"], pings.rows["lng"])
            return np.array(list(map(self._codes.__getitem__, zone_ids)))[indexes]
        column = pings.rows[name].astype(np.float64)
        # Phones report an unknown speed or accuracy as a negative number.
        return np.where(column < 0, nan, column) if name in OPTIONAL_PING_FIELDS else column

    def _match_condition(
        self, condition: SkipCondition, columns: dict[str, Float64Array], category_names: set[str]
    ) -> BoolArray:
        """Return for each ping whether its first value at the paths of `condition` matches."""
        matches: BoolArray = np.array(bool(condition.missing))
        for name, *_ in reversed(condition.paths):
            column = columns[name]
            if name in category_names:
                codes, indexes = np.unique(column, return_inverse=True)
                texts = map(self._codes.decode_category, codes.tolist())
                column_matches = np.array(list(map(self._predicates[condition], texts)), bool)[indexes]
            else:
                column_matches = _match_numbers(condition, column)
            matches = np.where(np.isnan(column), matches, column_matches)
        return matches


def _match_numbers(condition: SkipCondition, numbers: Float64Array) -> BoolArray:
    """`condition.matches_value` for each of `numbers` that is not NaN."""
    matches = np.full(len(numbers), not condition.missing)
    if condition.below is not None:
        matches &= numbers < condition.below
    if condition.above is not None:
        matches &= numbers > condition.above
    for tokens, is_inverted in ((condition.is_in, False), (condition.not_in, True)):
        if tokens is not None:
            listed_numbers = [number for number in map(parse_number, tokens) if number is not None]
            matches &= np.isin(numbers, listed_numbers, invert=is_inverted)
    return matches
