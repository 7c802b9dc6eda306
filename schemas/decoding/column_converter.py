"""Converts a batch of one field's values from a topic.

The fast paths convert a list in which every value is valid and has one common form, and raise ValueError or TypeError
for any other list. `FieldRule.convert_value` then decides value by value, so it alone rejects values.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from curbcast.schemas.decoding.field_extractor import Column
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.events import MAX_TIMESTAMP_MS, MIN_TIMESTAMP_MS
from curbcast.schemas.mapping.rules import FieldRule
from curbcast.schemas.timestamps import QUARTER_HOUR_MS, parse_utc_offset_ms
from curbcast.schemas.value_types import MAX_MAGNITUDE, MAX_NUMBER_LENGTH, CategoryType, get_default_epoch_scale

# One unusual value sends only a slice of this size to the scalar conversion.
_SLICE_SIZE = 128
# For fewer values, numpy's overhead exceeds its gain.
_MIN_NUMPY_SIZE = 4

_INT64_LIST = list[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]]
_FLOAT_LIST = list[Annotated[float, Meta(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]]
_NON_SEPARATOR_BYTES = bytes(byte for byte in range(256) if byte not in b",|")
_NUMBER_LIST_DECODER = msgspec.json.Decoder(list[int | float])


class ColumnConverter:
    """Applies `rule` to lists of source values."""

    def __init__(self, rule: FieldRule) -> None:
        self._rule = rule
        self._options = rule.options
        annotation = rule.field.value_type.annotation
        if not rule.field.required and rule.field.default is None:
            annotation = annotation | None
        self._canonical_list_type: Any = list[annotation]  # type: ignore[valid-type]
        self._fast_paths = self._select_fast_paths()

    def convert_column(self, column: Column, row_errors: dict[int, str]) -> Column:
        """Return the canonical values of `column`, with None for each invalid one.

        The reason for an invalid value is added to `row_errors` under its index, unless that row already has one.
        """
        if (converted := self._try_fast_paths(column)) is not None:
            return converted
        if not self._fast_paths or len(column) <= _SLICE_SIZE:
            return self._convert_each_value(column, 0, row_errors)
        converted = []
        for start in range(0, len(column), _SLICE_SIZE):
            values = column[start : start + _SLICE_SIZE]
            converted += self._try_fast_paths(values) or self._convert_each_value(values, start, row_errors)
        return converted

    def _select_fast_paths(self) -> list[Callable[[Column], Column]]:
        if self._rule.null_tokens or self._rule.value_map or self._options.time_format:
            return []
        if isinstance(self._rule.field.value_type, CategoryType):
            return [self._convert_categories, _convert_integer_ids]
        if self._options.coordinate_index is not None:
            return [self._convert_points]
        if self._options.has_local_epochs:
            return [self._convert_local_epochs, self._convert_iso_times]
        fast_paths: list[Callable[[Column], Column]] = [] if self._options.scale else [self._validate_canonical]
        match self._rule.field.kind:
            case "id":
                fast_paths.append(_convert_integer_ids)
            case "time":
                fast_paths += [self._convert_epochs, self._convert_iso_times]
            case "number":
                fast_paths.append(self._convert_numbers)
        return fast_paths

    def _try_fast_paths(self, column: Column) -> Column | None:
        for fast_path in self._fast_paths:
            try:
                return fast_path(column)
            except ValueError, TypeError:
                continue
        if self._rule.field.required or None not in column:
            return None
        non_null_values = [value for value in column if value is not None]
        converted = self._try_fast_paths(non_null_values) if non_null_values else []
        if converted is None:
            return None
        converted_values = iter(converted)
        default = self._rule.field.default
        return [default if value is None else next(converted_values) for value in column]

    def _convert_each_value(self, column: Column, first_row: int, row_errors: dict[int, str]) -> Column:
        convert_value = self._rule.convert_value
        converted = []
        # Enum values and times with one-second resolution repeat. Only strings are cached, because True == 1.
        cache: dict[str, Any] = {}
        for row, value in enumerate(column, first_row):
            try:
                if type(value) is not str:
                    converted.append(convert_value(value))
                    continue
                if value not in cache:
                    cache[value] = convert_value(value)
                converted.append(cache[value])
            except BadRecord as error:
                row_errors.setdefault(row, str(error))
                converted.append(None)
        return converted

    def _validate_canonical(self, column: Column) -> Column:
        validated: Column = msgspec.convert(column, self._canonical_list_type)
        return validated

    def _convert_categories(self, column: Column) -> Column:
        distinct_values = set(column)
        # A set would merge True with 1.
        if not all(value is None or type(value) is str for value in distinct_values):
            raise TypeError("the values are not all strings")
        categories = {value: self._rule.convert_value(value) for value in distinct_values}
        return list(map(categories.__getitem__, column))

    def _convert_numbers(self, column: Column) -> Column:
        if type(column[0]) is str:
            column = _parse_json_numbers(column, numbers_per_text=1)
        if self._options.scale:
            multiplier, divisor = self._options.scale
            column = [value * multiplier / divisor for value in msgspec.convert(column, _FLOAT_LIST)]
        return self._validate_canonical(column)

    def _convert_points(self, column: Column) -> Column:
        index = self._options.coordinate_index or 0
        if type(column[0]) is list:
            points = msgspec.convert(column, list[tuple[float, float]])
            return self._convert_numbers([point[index] for point in points])
        return self._convert_numbers(_parse_json_numbers(column, numbers_per_text=2)[index::2])

    def _convert_epochs(self, column: Column) -> Column:
        if type(column[0]) is str:
            if not column[0].isdigit():
                raise ValueError("the values are not epochs")
            column = _parse_json_numbers(column, numbers_per_text=1)
        # A column that mixes seconds and milliseconds fails the range check.
        multiplier, divisor = self._options.scale or get_default_epoch_scale(column[0])
        try:
            integers = msgspec.convert(column, _INT64_LIST)
        except ValueError:
            if divisor != 1:
                raise
            return _validate_timestamps(np.rint(np.array(msgspec.convert(column, _FLOAT_LIST)) * multiplier))
        if divisor == 1:
            return self._validate_canonical([value * multiplier for value in integers])
        return self._validate_canonical([value // divisor for value in integers])

    def _convert_local_epochs(self, column: Column) -> Column:
        return self._convert_local_times(np.array(self._convert_epochs(column)))

    def _convert_iso_times(self, column: Column) -> Column:
        """msgspec validates the syntax. numpy parses much faster than `datetime` objects, but reads no offsets."""
        if len(column) < _MIN_NUMPY_SIZE:
            raise ValueError("too few values for numpy")
        first_time = msgspec.convert(column, list[datetime])[0]
        lines = "\n".join(column) + "\n"
        if first_time.tzinfo is None:
            return self._convert_local_iso_times(column, lines)
        offset = "Z" if column[0].endswith("Z") else column[0][-len("+00:00") :]
        terminator = f"{offset}\n"
        is_extended_offset = offset == "Z" or offset.startswith(("+", "-"))
        offset_ms = parse_utc_offset_ms(offset)
        if not is_extended_offset or offset_ms is None or lines.count(terminator) != len(column):
            raise ValueError("the values do not share one UTC offset")
        local_ms = np.array(lines.split(terminator)[:-1], "datetime64[ms]").view(np.int64)
        return _validate_timestamps(local_ms - offset_ms)

    def _convert_local_iso_times(self, column: Column, lines: str) -> Column:
        # A date has two dashes, so any further dash starts a negative offset.
        if lines.count("-") != 2 * len(column) or "Z" in lines or "z" in lines or "+" in lines:
            raise ValueError("some values have a UTC offset")
        return self._convert_local_times(np.array(column, "datetime64[ms]").view(np.int64))

    def _convert_local_times(self, local_ms: NDArray[np.int64]) -> Column:
        get_offset_ms = self._options.timezone_converter.get_offset_ms
        quarter_hours = local_ms // QUARTER_HOUR_MS
        if quarter_hours.min() == quarter_hours.max():
            return _validate_timestamps(local_ms - get_offset_ms(int(quarter_hours[0])))
        unique_quarter_hours, inverse = np.unique(quarter_hours, return_inverse=True)
        offsets_ms = np.array(list(map(get_offset_ms, unique_quarter_hours.tolist())))
        return _validate_timestamps(local_ms - offsets_ms[inverse])


def _convert_integer_ids(column: Column) -> Column:
    # Encoding the list as JSON and splitting it is three times as fast as `map(str, column)`.
    json_array = msgspec.json.encode(msgspec.convert(column, _INT64_LIST)).decode()
    return json_array.strip("[]").split(",")


def _validate_timestamps(timestamps_ms: NDArray[Any]) -> Column:
    if not MIN_TIMESTAMP_MS <= timestamps_ms.min() <= timestamps_ms.max() <= MAX_TIMESTAMP_MS:
        raise ValueError("a timestamp is out of range")
    validated: Column = timestamps_ms.astype(np.int64, copy=False).tolist()
    return validated


def _parse_json_numbers(texts: Column, numbers_per_text: int) -> Column:
    """Parse `texts`, each of `numbers_per_text` comma-separated JSON numbers, to one flat list in one call."""
    separators = "|".join(texts).encode().translate(None, _NON_SEPARATOR_BYTES)
    expected_separators = b"|".join([b"," * (numbers_per_text - 1)] * len(texts))
    if separators != expected_separators or max(map(len, texts)) > MAX_NUMBER_LENGTH:
        raise ValueError("a text is too long or has the wrong number of commas")
    numbers: Column = _NUMBER_LIST_DECODER.decode("[" + ",".join(texts) + "]")
    if len(numbers) != numbers_per_text * len(texts):
        raise ValueError("a text is empty")
    return numbers
