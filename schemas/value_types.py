"""The conversion of one source value to a canonical id, number, count, timestamp or enum value.

This module alone defines which values are valid and what they mean, for topics and for every file format. The
vectorised fast paths in `decoding` and `tables` only recognise common valid forms, and pass all other values here.
"""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, override
from uuid import UUID

from msgspec import Meta

from curbcast.schemas.errors import BadRecord
from curbcast.schemas.events import MAX_ID_LENGTH, MAX_TIMESTAMP_MS, MIN_TIMESTAMP_MS, Id, TimestampMs
from curbcast.schemas.timestamps import (
    MAX_TIME_LENGTH,
    DateParser,
    FixedDateParser,
    TimezoneConverter,
    datetime_to_epoch_ms,
    get_timezone_converter,
    parse_spreadsheet_time,
    parse_timestamp_ms,
)
from curbcast.schemas.wrapped_values import unwrap_value

type ValueKind = Literal["id", "time", "number", "count", "enum"]

# Text that means a missing value in any CSV cell.
NULL_TOKENS = frozenset({"", "null", "\\n", "nan", "n/a", "#n/a", "<na>"})
# Text that means a missing value from any source, in every field that is not an id.
_NON_ID_NULL_TOKENS = NULL_TOKENS | {"na", "none", "nat", "-"}
# Protobuf and many databases write these for a timestamp that is not set.
_UNSET_TIME_TOKENS = frozenset({"0", "0000-00-00 00:00:00"})
# The zero values of timestamp types: the epoch, and in Go and .NET the start of the year 1.
_UNSET_TIMES_MS = (0, -62_135_596_800_000)
_ANY_DATE_PARSER = FixedDateParser("day-first", year=2000)

MAX_NUMBER_LENGTH = 100
MAX_MAGNITUDE = 1e30
# From this magnitude on, a float cannot represent every integer.
MAX_EXACT_FLOAT = 2**53

# These patterns are valid for both Python's and Polars' regular expressions.
NUMBER_PATTERN = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
COORDINATE_PAIR_PATTERN = (
    r"(?i)^\s*(?:SRID=4326;)?(?:POINT\s*(?:Z\s*)?)?[(\[]?\s*"
    rf"({NUMBER_PATTERN})(?:\s*[,;]\s*|\s+)({NUMBER_PATTERN})(?:[,;\s]+{NUMBER_PATTERN})?"
    r"\s*[)\]]?\s*$"
)
# In 1,234 or 1.234, the separator can be either a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER_PATTERN = r"^[1-9][0-9]{0,2}([.,])[0-9]{3}$"
# A spreadsheet rounds an epoch to the form 1.70405E+12, which is wrong by up to hours.
ROUNDED_EPOCH_PATTERN = r"^[0-9][.,][0-9]{1,6}E\+"

LOST_DIGITS_MESSAGE = "has lost digits to a spreadsheet's 1.23E+15 form: save the column as text"
_UNKNOWN_SCALE_MESSAGE = "must be a number, not base64: in Debezium, set `decimal.handling.mode=string`"

_NUMBER = re.compile(NUMBER_PATTERN)
_COORDINATE_PAIR = re.compile(COORDINATE_PAIR_PATTERN)
_AMBIGUOUS_NUMBER = re.compile(AMBIGUOUS_NUMBER_PATTERN)
_ROUNDED_EPOCH = re.compile(ROUNDED_EPOCH_PATTERN)
_DECIMAL_COMMA_NUMBER = re.compile(r"[+-]?[0-9]+,[0-9]+")
_GROUPED_NUMBER = re.compile(
    r"[1-9][0-9]{0,2}(?P<separator>[.,' ])[0-9]{3}(?:(?P=separator)[0-9]{3})*(?:(?!(?P=separator))[.,][0-9]+)?"
)
_DECORATED_NUMBER = re.compile(r"\([0-9.,]{1,30}\)|-?[0-9][0-9.,]{0,30}[^0-9.,]{1,10}")
_PROTOBUF_DURATION = re.compile(r"-?[0-9]{1,12}(?:\.[0-9]{1,9})?s")
_PADDED_BASE64 = re.compile(r"[A-Za-z0-9+/]{2,40}={1,2}")
_COMPACT_DATE = re.compile(r"[0-9]{8}")
_UUID_BYTES = 16


class UnitScale(NamedTuple):
    """The factor from a source unit to the canonical unit. A fraction keeps integer nanoseconds exact."""

    multiplier: float
    divisor: float


EPOCH_SECONDS = UnitScale(multiplier=1000, divisor=1)
EPOCH_MILLISECONDS = UnitScale(multiplier=1, divisor=1)


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """How a source writes one field's values. A mapping sets these, and a file reader infers some of them."""

    timezone_converter: TimezoneConverter
    date_parser: DateParser
    scale: UnitScale | None = None
    # A `strptime` pattern.
    time_format: str | None = None
    # If the source value is a point: the index of this field's coordinate in it.
    coordinate_index: int | None = None
    # Whether that point is in Well-Known Binary.
    is_wkb: bool = False
    decimal_mark: str | None = None
    # Whether numbers such as 45446.35 and 202406030830 are local times. On a topic, a number is always an epoch.
    has_spreadsheet_times: bool = False
    # Whether an epoch is a local time that is encoded as if it were UTC.
    has_local_epochs: bool = False


def normalize_token(value: Any) -> str | None:
    """Return the lowercase text by which `value` is compared with a mapping's values, or None if it is blank."""
    value = unwrap_value(value)
    if type(value) is Decimal and _is_exact_integer(value):
        value = int(value)
    if isinstance(value, float):
        if value.is_integer():
            return str(int(value))
        return None if math.isnan(value) else str(value)
    token = "" if value is None else str(value).strip().lower()
    if "," in token and _DECIMAL_COMMA_NUMBER.fullmatch(token):
        token = token.replace(",", ".")
    if token.endswith(".0") and (integer_part := token.removesuffix(".0")).removeprefix("-").isdecimal():
        return integer_part
    return token or None


def parse_number(value: Any) -> float | int | None:
    """Return `value` as a finite number, or None. Text may have a decimal comma. Booleans are not numbers."""
    if type(value) is str:
        text = value.strip().replace(",", ".")
        if len(text) > MAX_NUMBER_LENGTH or not _NUMBER.fullmatch(text):
            return None
        value = int(text) if text.isdigit() else float(text)
    elif type(value) is Decimal:
        value = float(value)
    elif type(value) is not float and type(value) is not int:
        scalar = unwrap_value(value)
        return None if scalar is value else parse_number(scalar)
    return value if abs(value) < MAX_MAGNITUDE else None


class ValueType(ABC):
    """The type of a canonical field: its valid values, and their conversion from source values."""

    kind: ClassVar[ValueKind]

    @property
    @abstractmethod
    def annotation(self) -> Any:
        """The msgspec type of the values that are already canonical."""

    @abstractmethod
    def convert_value(self, value: Any, options: ConversionOptions) -> Any:
        """Return the canonical form of `value`, or None if it is invalid.

        Raises `BadRecord` if there is a more specific reason than the one from `describe_constraint`.
        """

    @abstractmethod
    def describe_constraint(self, options: ConversionOptions) -> str:
        """Return the error text for an invalid value, to follow the field's name."""

    def is_null_token(self, token: str, is_required: bool) -> bool:
        """Return whether the normalized `token` of an unconvertible value means that the value is missing."""
        return token in _NON_ID_NULL_TOKENS


@dataclass(frozen=True)
class IdType(ValueType):
    """Text of 1 to `MAX_ID_LENGTH` characters. Integers and UUIDs are converted to text."""

    kind = "id"

    @property
    @override
    def annotation(self) -> Any:
        return Id

    @override
    def convert_value(self, value: Any, options: ConversionOptions) -> str | None:
        if type(value) is bytes:
            value = _decode_binary_id(value)
        elif type(value) in (int, UUID):
            value = str(value)
        elif _is_exact_integer(value):
            value = str(int(value))
        return value if type(value) is str and 0 < len(value) <= MAX_ID_LENGTH else None

    @override
    def describe_constraint(self, options: ConversionOptions) -> str:
        return f"must be a string or an integer of 1 to {MAX_ID_LENGTH} characters"

    @override
    def is_null_token(self, token: str, is_required: bool) -> bool:
        return False


@dataclass(frozen=True)
class CategoryType(IdType):
    """An extra field's text. Numbers and booleans are converted, so that a CSV cell and a JSON value agree."""

    @override
    def convert_value(self, value: Any, options: ConversionOptions) -> str | None:
        if type(value) is bool or (type(value) in (float, Decimal) and (parse_number(value) or 0) % 1):
            return normalize_token(value)
        text = unicodedata.normalize("NFC", super().convert_value(value, options) or "").strip()
        token = text.lower()
        if token in NULL_TOKENS:
            return None
        return token if token in ("true", "false") else text

    @override
    def describe_constraint(self, options: ConversionOptions) -> str:
        return f"must be a string of 1 to {MAX_ID_LENGTH} characters, a number or a boolean"

    @override
    def is_null_token(self, token: str, is_required: bool) -> bool:
        return token in NULL_TOKENS


def _is_exact_integer(value: Any) -> bool:
    """Return whether `value` is a float or a decimal that identifies exactly one integer."""
    if type(value) is float:
        return value.is_integer() and abs(value) < MAX_EXACT_FLOAT
    if type(value) is not Decimal or not value.is_finite():
        return False
    return value.adjusted() < MAX_ID_LENGTH and value == value.to_integral_value()


def _decode_binary_id(value: bytes) -> str | None:
    """Parquet stores a UUID as 16 bytes, and some writers store all text as bytes."""
    with suppress(UnicodeError):
        if (text := value.decode()).isprintable():
            return text
    return str(UUID(bytes=value)) if len(value) == _UUID_BYTES else None


@dataclass(frozen=True)
class EnumType(ValueType):
    """One of `allowed_values`, ignoring case and whether words are separated by spaces, dashes or underscores."""

    kind = "enum"
    allowed_values: tuple[str, ...]

    @property
    @override
    def annotation(self) -> Any:
        return Literal[self.allowed_values]

    @override
    def convert_value(self, value: Any, options: ConversionOptions) -> str | None:
        token = normalize_token(value) or ""
        token = token.replace(" ", "_").replace("-", "_").replace("canceled", "cancelled")
        return token if token in self.allowed_values else None

    @override
    def describe_constraint(self, options: ConversionOptions) -> str:
        return f"must be one of {', '.join(self.allowed_values)}"


@dataclass(frozen=True, kw_only=True)
class NumberType(ValueType):
    """A float from `min_value` to `max_value`, inclusive. A coordinate never has thousands separators."""

    kind: ClassVar[ValueKind] = "number"
    # The decimal mark that is assumed when the source does not show its own.
    default_decimal_mark: ClassVar[str | None] = "."
    min_value: float
    max_value: float
    is_coordinate: bool = False
    # Whether the number is in seconds, and so may be a Protobuf Duration, such as "1.5s".
    is_duration: bool = False

    @property
    @override
    def annotation(self) -> Any:
        return Annotated[float, Meta(ge=self.min_value, le=self.max_value)]

    @override
    def convert_value(self, value: Any, options: ConversionOptions) -> float | None:
        if options.coordinate_index is not None:
            value = get_coordinate(value, options.coordinate_index)
        if type(value) is str:
            if self.is_duration and _PROTOBUF_DURATION.fullmatch(value):
                return self.convert_value(float(value.removesuffix("s")), replace(options, scale=None))
            value = self._normalize_text(value, options.decimal_mark)
        if (number := parse_number(value)) is None:
            if type(value) is str and _DECORATED_NUMBER.fullmatch(value):
                raise BadRecord(f"{self.describe_constraint(options)}, without a unit, brackets or a trailing sign")
            if type(value) is str and _PADDED_BASE64.fullmatch(value):
                raise BadRecord(_UNKNOWN_SCALE_MESSAGE)
            return None
        number = float(number)
        if options.scale:
            number = number * options.scale.multiplier / options.scale.divisor
        return number if self.min_value <= number <= self.max_value else None

    @override
    def describe_constraint(self, options: ConversionOptions) -> str:
        constraint = f"must be a number from {self.min_value:.12g} to {self.max_value:.12g}"
        if options.coordinate_index is None:
            return constraint
        point_form = "a WKB point" if options.is_wkb else "a pair of numbers"
        return f"must be {point_form}, and this one {constraint}"

    def _normalize_text(self, text: str, decimal_mark: str | None) -> str:
        """Return `text` in ASCII characters and without thousands separators."""
        text = text.strip()
        if len(text) > MAX_NUMBER_LENGTH:
            return text
        if not text.isascii():
            text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        if self.is_coordinate or not (match := _GROUPED_NUMBER.fullmatch(text)):
            return text
        separator = match["separator"]
        if _AMBIGUOUS_NUMBER.match(text):
            if separator == (decimal_mark or self.default_decimal_mark):
                return text
            if decimal_mark is None and self.default_decimal_mark is not None:
                raise BadRecord("is written like 1,234, which may be thousands or a decimal comma")
        return text.replace(separator, "")


def get_coordinate(point: Any, index: int) -> Any:
    """Return item `index` of a `point` given as text or as an array of 2 or 3 items, or None if it is neither."""
    if type(point) is str and len(point) <= MAX_NUMBER_LENGTH and (match := _COORDINATE_PAIR.match(point)):
        point = match.groups()
    return point[index] if type(point) in (list, tuple) and len(point) in (2, 3) else None


@dataclass(frozen=True, kw_only=True)
class CountType(NumberType):
    """An integer from `min_value` to `max_value`, inclusive."""

    kind = "count"
    # A count has no fraction, so both 1.234 and 1,234 are 1234.
    default_decimal_mark = None

    @property
    @override
    def annotation(self) -> Any:
        return Annotated[int, Meta(ge=int(self.min_value), le=int(self.max_value))]

    @override
    def convert_value(self, value: Any, options: ConversionOptions) -> int | None:
        number = super().convert_value(value, options)
        return int(number) if number is not None and number.is_integer() else None

    @override
    def describe_constraint(self, options: ConversionOptions) -> str:
        return f"must be a whole number from {self.min_value:.0f} to {self.max_value:.0f}"


@dataclass(frozen=True)
class TimestampType(ValueType):
    """Epoch milliseconds from `MIN_TIMESTAMP_MS` to `MAX_TIMESTAMP_MS`, inclusive."""

    kind = "time"

    @property
    @override
    def annotation(self) -> Any:
        return TimestampMs

    @override
    def convert_value(self, value: Any, options: ConversionOptions) -> int | None:
        epoch_ms = _parse_time_value(value, options)
        return epoch_ms if epoch_ms is not None and MIN_TIMESTAMP_MS <= epoch_ms <= MAX_TIMESTAMP_MS else None

    @override
    def describe_constraint(self, options: ConversionOptions) -> str:
        constraint = "must be a time from 1973 to 5138"
        if options.time_format:
            return f"{constraint} in the format {options.time_format}"
        if options.scale:
            return f"{constraint} in the mapping's `unit`"
        return f"{constraint}: epoch milliseconds, epoch seconds or ISO 8601"

    @override
    def is_null_token(self, token: str, is_required: bool) -> bool:
        return super().is_null_token(token, is_required) or (not is_required and _is_unset_time(token))


def _is_unset_time(token: str) -> bool:
    if token in _UNSET_TIME_TOKENS:
        return True
    return parse_timestamp_ms(token, get_timezone_converter("UTC"), _ANY_DATE_PARSER) in _UNSET_TIMES_MS


def get_default_epoch_scale(epoch: float) -> UnitScale:
    """Return the unit of an `epoch` that has no declared one: seconds if it is too small to be milliseconds."""
    return EPOCH_SECONDS if epoch < MIN_TIMESTAMP_MS else EPOCH_MILLISECONDS


def _parse_time_value(value: Any, options: ConversionOptions) -> int | None:
    if isinstance(value, date):
        local_time = value if isinstance(value, datetime) else datetime.combine(value, time.min)
        return datetime_to_epoch_ms(local_time, options.timezone_converter)
    if options.time_format:
        text = str(int(value) if _is_exact_integer(value) else value).strip()
        return _parse_formatted_time(text, options.time_format, options.timezone_converter)
    number = parse_number(value)
    if type(value) is str:
        text = value.strip()
        # Eight digits are too few for an epoch, but can be a date.
        if number is None or _COMPACT_DATE.fullmatch(text):
            return parse_timestamp_ms(text, options.timezone_converter, options.date_parser)
        if options.has_spreadsheet_times and _ROUNDED_EPOCH.match(text):
            raise BadRecord(LOST_DIGITS_MESSAGE)
    return None if number is None else _convert_numeric_time(number, options)


def _convert_numeric_time(number: float, options: ConversionOptions) -> int:
    if options.has_spreadsheet_times and not options.scale and (local_ms := parse_spreadsheet_time(number)):
        return options.timezone_converter.to_epoch_ms(local_ms)
    multiplier, divisor = options.scale or get_default_epoch_scale(number)
    if number.is_integer():
        epoch_ms = int(number) * int(multiplier) // int(divisor)
    else:
        epoch_ms = round(number * multiplier / divisor)
    return options.timezone_converter.to_epoch_ms(epoch_ms) if options.has_local_epochs else epoch_ms


def _parse_formatted_time(text: str, time_format: str, timezone_converter: TimezoneConverter) -> int | None:
    if len(text) > MAX_TIME_LENGTH:
        return None
    try:
        return datetime_to_epoch_ms(datetime.strptime(text, time_format), timezone_converter)
    except ValueError:
        return None
