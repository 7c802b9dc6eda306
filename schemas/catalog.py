"""The field catalog: each input table's canonical fields, with their value types, derived from the event Structs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import msgspec
from msgspec import inspect

from curbcast.schemas.errors import BadRecord
from curbcast.schemas.events import (
    EXTRAS_KEY,
    INPUT_TOPICS,
    KEY_FIELDS,
    ORDERS_TOPIC,
    PINGS_TOPIC,
    REPORTS_TOPIC,
    RIDES_TOPIC,
    InputEvent,
    SourceEvent,
)
from curbcast.schemas.settings import format_option_name
from curbcast.schemas.value_types import (
    CategoryType,
    ConversionOptions,
    CountType,
    EnumType,
    IdType,
    NumberType,
    TimestampType,
    ValueKind,
    ValueType,
    normalize_token,
)
from curbcast.schemas.wkb import parse_wkb_point
from curbcast.schemas.wrapped_values import unwrap_value

TABLE_TOPICS = {"pings": PINGS_TOPIC, "orders": ORDERS_TOPIC, "trips": RIDES_TOPIC, "reports": REPORTS_TOPIC}
OD_COUNTS_TABLE = "od_counts"
TABLE_NAMES = (*TABLE_TOPICS, OD_COUNTS_TABLE)

# A wide row holds a whole order or trip, with a `<stage>_at` column for each event type. The first stage is the start
# event, and the others are outcomes.
LIFECYCLE_STAGES = {
    "orders": ("assigned", "arrived", "picked_up", "delivered", "cancelled", "unassigned"),
    "trips": ("requested", "completed", "cancelled"),
}
# The stages that can occur at any point after the start, and also before a reassignment.
UNORDERED_STAGES = ("cancelled", "unassigned")
# The fields of an outcome event, apart from `type` and `ts`.
OUTCOME_FIELDS = {"orders": ("order_id", "courier_id"), "trips": ("request_id",)}

MISSING_VALUE_MESSAGE = "is required"
_MAX_OD_COUNT = 10**8
# The square of an extra field's number still fits a float32.
MAX_EXTRA_NUMBER = 10**18


@dataclass(frozen=True)
class FieldSpec:
    """One canonical field. `default` replaces a missing value unless the field is `required`."""

    name: str
    value_type: ValueType
    required: bool
    default: Any = None
    # Whether the `features` file declares it. An invalid value is then missing, and does not reject its record.
    is_extra: bool = False

    @property
    def kind(self) -> ValueKind:
        return self.value_type.kind

    @property
    def column_name(self) -> str:
        """The field's column in a frame of parsed rows. The suffix keeps a user's name apart from all other columns."""
        return f"{self.name}:extra" if self.is_extra else self.name

    @property
    def allowed_values(self) -> tuple[str, ...]:
        """The values of an enum field, or an empty tuple for any other field."""
        return self.value_type.allowed_values if isinstance(self.value_type, EnumType) else ()

    def convert_value(self, value: Any, options: ConversionOptions) -> Any:
        """Return the canonical form of the source `value`, or the default if it is missing.

        Raises `BadRecord` with a message that is meant to follow the field's name. The message omits the value, so
        that rejected records can be counted by reason.
        """
        if options.is_wkb:
            value = parse_wkb_point(value)
        elif type(value) is dict:
            value = unwrap_value(value)
        if value is not None:
            converted = self.value_type.convert_value(value, options)
            if converted is not None:
                return converted
            token = normalize_token(value)
            if token is not None and not self.value_type.is_null_token(token, self.required):
                raise BadRecord(self.value_type.describe_constraint(options))
        if self.required:
            raise BadRecord(MISSING_VALUE_MESSAGE)
        return self.default


def _derive_value_type(field_name: str, type_info: inspect.Type) -> ValueType:
    match type_info:
        case inspect.UnionType(types=(non_null_type, inspect.NoneType())):
            return _derive_value_type(field_name, non_null_type)
        case inspect.StrType():
            return IdType()
        case inspect.IntType():
            return TimestampType()
        case inspect.FloatType(ge=float() | int() as min_value, le=float() | int() as max_value):
            is_coordinate = field_name.endswith(("lat", "lng"))
            is_duration = field_name.endswith("_s")
            return NumberType(
                min_value=min_value, max_value=max_value, is_coordinate=is_coordinate, is_duration=is_duration
            )
        case inspect.LiteralType(values=values):
            return EnumType(tuple(map(str, values)))
    raise TypeError(f"the event field `{field_name}` has the unsupported type {type_info}")


def _build_event_fields(topic: str) -> dict[str, FieldSpec]:
    return {
        field.name: FieldSpec(
            name=field.name,
            value_type=_derive_value_type(field.name, inspect.type_info(field.type)),
            required=field.required,
            default=None if field.required else field.default,
        )
        for field in msgspec.structs.fields(INPUT_TOPICS[topic])
        if field.encode_name != EXTRAS_KEY
    }


def _build_wide_row_fields(table: str) -> dict[str, FieldSpec]:
    fields = [field for field in EVENT_FIELDS[table].values() if field.name not in ("type", "ts")]
    fields += [FieldSpec(f"{stage}_at", TimestampType(), required=False) for stage in LIFECYCLE_STAGES[table]]
    return {field.name: field for field in fields}


# By table: the fields of a record or row that holds one event.
EVENT_FIELDS = {table: _build_event_fields(topic) for table, topic in TABLE_TOPICS.items()}
EVENT_FIELDS[OD_COUNTS_TABLE] = {
    "interval_start": FieldSpec("interval_start", TimestampType(), required=True),
    "origin_zone": FieldSpec("origin_zone", IdType(), required=True),
    "dest_zone": FieldSpec("dest_zone", IdType(), required=True),
    "count": FieldSpec("count", CountType(min_value=0, max_value=_MAX_OD_COUNT), required=True),
}
# By table: the fields of a wide record or row.
WIDE_ROW_FIELDS = {table: _build_wide_row_fields(table) for table in LIFECYCLE_STAGES}
# The built-in fields of a declared source. Below, a `table` that is not in `TABLE_NAMES` is such a source.
SOURCE_FIELDS = {"ts": FieldSpec("ts", TimestampType(), required=True), "id": FieldSpec("id", IdType(), required=False)}


def build_extra_field(name: str, is_category: bool) -> FieldSpec:
    """Return the declared field `name`, which is a number unless `is_category`."""
    number_type = NumberType(
        min_value=-MAX_EXTRA_NUMBER,
        max_value=MAX_EXTRA_NUMBER,
        is_coordinate=name.rpartition("_")[2] in ("lat", "lng"),
        is_duration=name.endswith("_s"),
    )
    return FieldSpec(name, CategoryType() if is_category else number_type, required=False, is_extra=True)


def get_event_fields(table: str) -> dict[str, FieldSpec]:
    """Return the built-in fields of one event of `table`."""
    return EVENT_FIELDS.get(table, SOURCE_FIELDS)


def get_topic_name(table: str) -> str:
    """Return the native topic of `table`, without the prefix."""
    return TABLE_TOPICS.get(table, table)


def get_event_type(table: str) -> type[InputEvent]:
    """Return the class of the events of `table`."""
    return INPUT_TOPICS.get(get_topic_name(table), SourceEvent)


def get_event_factory(table: str) -> Callable[..., Any]:
    """Return the function that builds an event of `table` from its built-in fields and then its `extras`."""
    return get_event_type(table) if table in TABLE_TOPICS else partial(SourceEvent, source=table)


def get_id_field(table: str) -> str:
    """Return the field by which the events of `table` are deduplicated."""
    return KEY_FIELDS.get(get_topic_name(table), "id")


def format_table_option(table: str) -> str:
    """Return the command-line option that names the files of `table`."""
    return format_option_name(table) if table in TABLE_NAMES else f"--source {table}"


def get_coordinate_prefixes(table: str) -> list[str]:
    """Return the name prefix of each latitude and longitude pair in `table`, such as "" and "dropoff_"."""
    return [name.removesuffix("lat") for name in get_event_fields(table) if name.endswith("lat")]


def get_event_time_fields(table: str) -> list[str]:
    """Return the fields that hold event times in the wide rows of `table`, or `ts` if it has no wide rows."""
    return [f"{stage}_at" for stage in LIFECYCLE_STAGES.get(table, ())] or ["ts"]


def get_ordered_time_pairs(table: str) -> list[tuple[str, str]]:
    """Return each (earlier, later) pair of time fields whose order the lifecycle of `table` fixes."""
    names = [f"{stage}_at" for stage in LIFECYCLE_STAGES.get(table, ()) if stage not in UNORDERED_STAGES]
    return list(combinations(names, 2))


def get_start_event_fields(table: str) -> list[str]:
    """Return the fields of `table` that only an assignment or a request has, and an outcome does not."""
    return [name for name in EVENT_FIELDS[table] if name not in ("type", "ts", *OUTCOME_FIELDS[table])]
