"""Parses and validates a `features` file."""

import tomllib
from functools import lru_cache
from operator import attrgetter
from typing import cast, get_args

from curbcast.schemas.catalog import EVENT_FIELDS, SOURCE_FIELDS, TABLE_NAMES, WIDE_ROW_FIELDS, get_coordinate_prefixes
from curbcast.schemas.definitions.config import (
    MAX_AGGREGATIONS,
    MAX_FIELDS_PER_TABLE,
    DefinitionError,
    FieldConfig,
    FileConfig,
    SourceConfig,
    convert_entry,
    parse_model_names,
    validate_choice,
    validate_name,
)
from curbcast.schemas.definitions.model import (
    DURATION_FIELD,
    EXTENSIBLE_TABLES,
    ZONE_FIELD,
    FeatureDefinitions,
    FieldDefinition,
    FieldKind,
    SourceDefinition,
)
from curbcast.schemas.definitions.view_parser import parse_view
from curbcast.schemas.errors import CurbcastError, escape_control_characters
from curbcast.schemas.events import INPUT_TOPICS
from curbcast.schemas.internal import CITY_RELAY_TOPIC, CONTROL_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.predictions import DEAD_LETTERS_TOPIC

# A source's name is also that of its topic and of its section in a mapping.
RESERVED_SOURCE_NAMES = (
    *TABLE_NAMES,
    *INPUT_TOPICS,
    *(PING_RELAY_TOPIC, CITY_RELAY_TOPIC, CONTROL_TOPIC, DEAD_LETTERS_TOPIC, "feature-log"),
    *("pickup-etas", "delivery-etas", "trip-etas", "od-demand", "parking-difficulty"),
    *("version", "timezone", "dates", "sources"),
)


@lru_cache(maxsize=16)
def parse_feature_definitions(text: str, file_name: str) -> FeatureDefinitions:
    """Return the definitions in the TOML `text`. Raises a `CurbcastError` with `file_name`, the key and the rule."""
    try:
        return _parse_document(convert_entry("", tomllib.loads(text), FileConfig))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CurbcastError(f"the features file {file_name} is not valid TOML: {error}") from None
    except DefinitionError as error:
        raise CurbcastError(f"the features file {file_name}: {escape_control_characters(str(error))}") from None


def _parse_document(config: FileConfig) -> FeatureDefinitions:
    fields: list[FieldDefinition] = []
    for table, entries in config.fields.items():
        validate_choice(f"fields.{table}", table, EXTENSIBLE_TABLES)
        fields += _parse_fields(f"fields.{table}", table, entries, _list_reserved_field_names(table))
    _validate_shared_names(fields)
    sources: list[SourceDefinition] = []
    for name, entry in config.sources.items():
        sources.append(_parse_source(name, entry, (*RESERVED_SOURCE_NAMES, *(source.name for source in sources))))
    inputs = FeatureDefinitions(fields=tuple(sorted(fields, key=attrgetter("name"))), sources=tuple(sources))
    views = tuple(parse_view(name, entry, inputs) for name, entry in config.views.items())
    if (aggregation_count := sum(len(view.aggregations) for view in views)) > MAX_AGGREGATIONS:
        raise DefinitionError("views", f"at most {MAX_AGGREGATIONS} aggregations are allowed, not {aggregation_count}")
    return FeatureDefinitions(fields=inputs.fields, sources=inputs.sources, views=views)


def _list_reserved_field_names(table: str) -> list[str]:
    point_names = [f"{prefix}point" for prefix in get_coordinate_prefixes(table)]
    derived_names = [ZONE_FIELD, DURATION_FIELD] if table in WIDE_ROW_FIELDS else [ZONE_FIELD]
    # A ride that named a courier would be outside the scope of an erasure.
    return ["courier_id", *EVENT_FIELDS[table], *WIDE_ROW_FIELDS.get(table, ()), *point_names, *derived_names]


def _parse_fields(key: str, table: str, entries: object, reserved_names: list[str]) -> list[FieldDefinition]:
    if not isinstance(entries, dict):
        raise DefinitionError(key, f"must be a table of field names and types, not {entries!r}")
    if len(entries) > MAX_FIELDS_PER_TABLE:
        raise DefinitionError(key, f"at most {MAX_FIELDS_PER_TABLE} fields are allowed, not {len(entries)}")
    fields: list[FieldDefinition] = []
    for name, entry in sorted(entries.items()):
        field_key = f"{key}.{name}"
        validate_name(field_key, name)
        if _normalize_name(name) in reserved_names:
            raise DefinitionError(
                field_key, f"{table} has a built-in field of that name, or reserves it; a mapping can rename yours"
            )
        if any(_normalize_name(field.name) == _normalize_name(name) for field in fields):
            raise DefinitionError(field_key, "differs from another field only in case or dashes")
        config = convert_entry(field_key, entry if isinstance(entry, dict) else {"type": str(entry)}, FieldConfig)
        validate_choice(field_key, config.type, get_args(FieldKind.__value__))
        models = parse_model_names(field_key, config.models)
        fields.append(FieldDefinition(table=table, name=name, kind=cast("FieldKind", config.type), models=models))
    return fields


def _validate_shared_names(fields: list[FieldDefinition]) -> None:
    """An order's field and a ping's field of the same name are one feature."""
    order_kinds = {field.name: field.kind for field in fields if field.table == "orders"}
    for field in fields:
        if field.table == "pings" and order_kinds.get(field.name, field.kind) != field.kind:
            raise DefinitionError(f"fields.pings.{field.name}", f"must have the type of `fields.orders.{field.name}`")


def _parse_source(name: str, entry: object, reserved_names: tuple[str, ...]) -> SourceDefinition:
    key = f"sources.{name}"
    validate_name(key, name)
    if _normalize_name(name) in map(_normalize_name, reserved_names):
        raise DefinitionError(key, "the name is that of a built-in table, topic or mapping key, or of another source")
    entries = convert_entry(key, entry, SourceConfig).fields
    fields = _parse_fields(f"{key}.fields", name, entries, list(SOURCE_FIELDS))
    if any(field.name == "courier_id" and field.kind == "number" for field in fields):
        raise DefinitionError(f"{key}.fields.courier_id", "must be a category, so that an erasure can match it")
    return SourceDefinition(name=name, fields=tuple(fields))


def _normalize_name(name: str) -> str:
    """Column names and mapping sections are matched regardless of these differences."""
    return name.lower().replace("-", "_")
