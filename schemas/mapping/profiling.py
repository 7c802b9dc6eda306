"""Profiles each column of a sample of records: the tokens of its name and the type of its values."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from functools import cached_property
from typing import Any, Literal

import msgspec

from curbcast.schemas.errors import BadRecord
from curbcast.schemas.mapping.name_hints import split_name
from curbcast.schemas.settings import DAY, SECOND
from curbcast.schemas.skip_rules import FieldPath
from curbcast.schemas.timestamps import (
    FixedDateParser,
    TimezoneConverter,
    get_timezone_converter,
    parse_spreadsheet_time,
    parse_timestamp_ms,
)
from curbcast.schemas.value_types import (
    COORDINATE_PAIR_PATTERN,
    MAX_NUMBER_LENGTH,
    ValueKind,
    get_coordinate,
    parse_number,
)
from curbcast.schemas.wkb import parse_wkb_point
from curbcast.schemas.wrapped_values import unwrap_value

type ColumnKind = ValueKind | Literal["point"]

_MAX_DEPTH = 6
_MAX_COLUMNS = 500
_MAX_ENUM_VALUES = 30
# A column has a type if at least this fraction of its values do, or all but one.
_MIN_TYPE_FRACTION = 0.8
_EPOCH_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# A numeric column is an epoch if its median is roughly in the years 2000 to 2100.
_MIN_EPOCH_S = 9e8
_MAX_EPOCH_S = 4.2e9
_MAX_LATITUDE = 90
_TYPE_SAMPLE_SIZE = 500
_TIME_IN_TEXT = re.compile(r"[0-9]:[0-9]|T[0-9]")
_TIME_OF_DAY = re.compile(r"(?i)[0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?(?: ?[ap]m)?")
_ROUTE_END_NAMES = {"0": "start", "-1": "end"}
# 2000 is a leap year, so every date without a year is valid in it.
_DATE_PARSERS = (FixedDateParser("day-first", year=2000), FixedDateParser("month-first", year=2000))


@dataclass(eq=False)
class ColumnProfile:
    """The non-empty sample values at one `path`, by record index. Local times are in `timezone`."""

    path: FieldPath
    values_by_row: dict[int, Any]
    timezone: str
    # If `path` has dates: the column whose times of day are joined to them.
    time_of_day_path: FieldPath | None = None

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @cached_property
    def name_tokens(self) -> set[str]:
        steps = (*self.path, *(self.time_of_day_path or ()))
        return split_name(" ".join(_ROUTE_END_NAMES.get(step, step) for step in steps))

    @cached_property
    def leaf_tokens(self) -> set[str]:
        return split_name(self.path[-1])

    @cached_property
    def values(self) -> list[Any]:
        """Evenly spaced values, which are enough to determine the type."""
        return list(self.values_by_row.values())[:: len(self.values_by_row) // _TYPE_SAMPLE_SIZE + 1]

    @cached_property
    def distinct_texts(self) -> list[str]:
        return list(dict.fromkeys(map(str, self.values_by_row.values())))

    @cached_property
    def numbers(self) -> dict[int, float]:
        return {row: number for row, value in self.values_by_row.items() if (number := parse_number(value)) is not None}

    @cached_property
    def times_ms(self) -> dict[int, int]:
        """The times by row, in the day and month order that reads the most values, and then gives the shortest span."""
        if self.epoch_unit:
            units_per_ms = _EPOCH_UNITS_PER_SECOND[self.epoch_unit] / SECOND
            return {row: round(number / units_per_ms) for row, number in self.numbers.items() if number}
        converter = get_timezone_converter(self.timezone)
        alternatives = [
            {row: ms for row, value in self.values_by_row.items() if (ms := _parse_time(value, converter, date_parser))}
            for date_parser in _DATE_PARSERS
        ]
        return max(alternatives, key=lambda times: (len(times), -_compute_span(times.values())))

    @cached_property
    def points(self) -> dict[int, tuple[float, float]]:
        """The latitude and longitude by row, under `point_format`."""
        points = {}
        for row, value in self.values_by_row.items():
            pair = value.get("coordinates") if type(value) is dict else _parse_wkb(value) or value
            first = parse_number(get_coordinate(pair, 0))
            second = parse_number(get_coordinate(pair, 1))
            if first is not None and second is not None:
                points[row] = (first, second) if self.point_format == "lat,lng" else (second, first)
        return points

    @cached_property
    def sorted_magnitudes(self) -> list[float]:
        """The absolute values of the numbers, or an empty list unless most values are numbers."""
        magnitudes = sorted(abs(number) for number in map(parse_number, self.values) if number is not None)
        return magnitudes if self._is_dominant(len(magnitudes)) else []

    @property
    def median_magnitude(self) -> float:
        return self.sorted_magnitudes[len(self.sorted_magnitudes) // 2] if self.sorted_magnitudes else 0

    @cached_property
    def epoch_unit(self) -> str | None:
        """The unit in which the values are plausible epochs, if there is one."""
        for unit, units_per_second in _EPOCH_UNITS_PER_SECOND.items():
            if _MIN_EPOCH_S < self.median_magnitude / units_per_second < _MAX_EPOCH_S:
                return unit
        return None

    @cached_property
    def is_formatted_timestamp(self) -> bool:
        return self._is_dominant(sum(map(_is_formatted_timestamp, self.values)))

    @cached_property
    def is_date_only(self) -> bool:
        """Whether the values are dates that have no time of day."""
        return self.is_formatted_timestamp and not any(_TIME_IN_TEXT.search(str(value)) for value in self.values)

    @cached_property
    def is_time_of_day(self) -> bool:
        return self._is_dominant(sum(1 for value in self.values if _TIME_OF_DAY.fullmatch(str(value).strip())))

    @cached_property
    def point_format(self) -> str | None:
        """The mapping's point `format` that the first value suggests, or None if it is not a point."""
        value = self.values[0]
        if type(value) is dict:
            return "geojson"
        if _parse_wkb(value):
            return "wkb"
        if type(value) is list:
            return "lng,lat" if len(value) == 2 and all(type(item) is float for item in value) else None
        # Both coordinates must have a decimal point, since "52,5" is one number.
        if type(value) is not str or value.count(".") < 2:
            return None
        if not (match := re.match(COORDINATE_PAIR_PATTERN, value[:MAX_NUMBER_LENGTH])):
            return None
        if "POINT" in value.upper():
            return "wkt"
        return "lng,lat" if abs(float(match[1])) > _MAX_LATITUDE else "lat,lng"

    def matches_kind(self, kind: ColumnKind) -> bool:
        """Return whether the values could be the source of a field of `kind`."""
        if kind == "point":
            return self.point_format is not None
        if self.point_format or type(self.values[0]) in (list, bool):
            return False
        if kind == "time":
            return (self.is_formatted_timestamp and not self.is_date_only) or self.epoch_unit is not None
        if kind == "enum":
            return len(self.distinct_texts) <= _MAX_ENUM_VALUES
        if kind == "id":
            if self.sorted_magnitudes:
                return all(magnitude.is_integer() for magnitude in self.sorted_magnitudes)
            return not self.is_formatted_timestamp
        return bool(self.sorted_magnitudes)

    def _is_dominant(self, value_count: int) -> bool:
        is_single_exception = value_count == len(self.values) - 1 > 1
        return is_single_exception or value_count >= _MIN_TYPE_FRACTION * len(self.values)


def _parse_wkb(value: Any) -> tuple[float, float] | None:
    with suppress(BadRecord):
        if type(point := parse_wkb_point(value)) is tuple:
            return point
    return None


def _is_formatted_timestamp(value: Any) -> bool:
    utc = get_timezone_converter("UTC")
    return any(_parse_time(value, utc, date_parser) for date_parser in _DATE_PARSERS)


def _parse_time(value: Any, converter: TimezoneConverter, date_parser: FixedDateParser) -> int | None:
    text = value.isoformat() if isinstance(value, date) else value
    return parse_timestamp_ms(text.strip(), converter, date_parser) if type(text) is str else None


def _compute_span(numbers: Collection[int]) -> int:
    return max(numbers, default=0) - min(numbers, default=0)


def profile_columns(records: list[dict[str, Any]], timezone: str, is_file: bool) -> list[ColumnProfile]:
    """Return a profile for each leaf path of `records`, in order of first appearance.

    Local times are in `timezone`. Numbers can be spreadsheet times only if `is_file`.
    """
    values_by_path: dict[FieldPath, dict[int, Any]] = {}
    for row, record in enumerate(records):
        for path, value in _iter_leaves(record, ()):
            if path in values_by_path or len(values_by_path) < _MAX_COLUMNS:
                values_by_path.setdefault(path, {})[row] = value
    columns = [ColumnProfile(path, values_by_row, timezone) for path, values_by_row in values_by_path.items()]
    columns = [_join_time_of_day(column, columns) if column.is_date_only else column for column in columns]
    # A spreadsheet writes all its times in one form, so beside another form such numbers are not times.
    if is_file and not any(column.matches_kind("time") for column in columns):
        columns = list(map(_convert_spreadsheet_times, columns))
    joined_paths = {column.time_of_day_path for column in columns}
    return [column for column in columns if column.path not in joined_paths]


def _convert_spreadsheet_times(column: ColumnProfile) -> ColumnProfile:
    """Return `column` with datetimes if all its numbers are serial numbers or all-digit times, and not just dates."""
    local_times_ms = {row: parse_spreadsheet_time(number) or 0 for row, number in column.numbers.items()}
    if not (
        column.sorted_magnitudes and all(local_times_ms.values()) and any(ms % DAY for ms in local_times_ms.values())
    ):
        return column
    epoch = datetime(1970, 1, 1)
    return replace(
        column, values_by_row={row: epoch + timedelta(milliseconds=ms) for row, ms in local_times_ms.items()}
    )


def _join_time_of_day(dates: ColumnProfile, columns: list[ColumnProfile]) -> ColumnProfile:
    """Join `dates` with the one of `columns`, if any, that has times of day under a corresponding name."""
    for times in columns:
        if times.name_tokens - {"time"} == dates.name_tokens - {"date"} and times.is_time_of_day:
            texts = {
                row: f"{day} {times.values_by_row[row]}"
                for row, day in dates.values_by_row.items()
                if row in times.values_by_row
            }
            return replace(dates, values_by_row=texts, time_of_day_path=times.path) if texts else dates
    return dates


def _iter_leaves(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the non-empty values under `value` with their paths. A nested GeoJSON geometry is one leaf.

    The leaves of a route, which is an array of coordinate pairs, are its first and its last point.
    """
    value = unwrap_value(value)
    if type(value) is str and value.startswith("[["):
        with suppress(ValueError, RecursionError):
            value = msgspec.json.decode(value)
    if type(value) is list and value and type(value[0]) is list:
        for step in _ROUTE_END_NAMES:
            yield (*path, step), value[int(step)]
    elif type(value) is not dict or (path and type(value.get("coordinates")) is list):
        if value is not None and value != "" and not (type(value) is float and math.isnan(value)):
            yield path, value
    elif len(path) < _MAX_DEPTH:
        for key, child in value.items():
            if key != "":
                yield from _iter_leaves(child, (*path, str(key)))
