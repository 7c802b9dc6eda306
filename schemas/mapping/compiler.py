"""Validates a mapping file's sections and compiles them to rules."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from difflib import get_close_matches

from curbcast.schemas.catalog import (
    OD_COUNTS_TABLE,
    TABLE_NAMES,
    WIDE_ROW_FIELDS,
    FieldSpec,
    build_extra_field,
    get_coordinate_prefixes,
    get_event_fields,
)
from curbcast.schemas.definitions.model import FieldDefinition
from curbcast.schemas.mapping.config import FieldConfig, MappingConfig, SectionConfig
from curbcast.schemas.mapping.rules import FieldRule, TableMapping
from curbcast.schemas.settings import Settings
from curbcast.schemas.skip_rules import (
    FieldPath,
    SkipCondition,
    SkipRule,
    compile_skip_rule,
    normalize_tokens,
    parse_paths,
)
from curbcast.schemas.timestamps import FixedDateParser, TimezoneConverter, get_timezone_converter
from curbcast.schemas.value_types import ConversionOptions, UnitScale, normalize_token

# Each unit has the (multiplier, divisor) that converts it to the canonical unit.
type _Units = dict[str, tuple[float, float]]

_TIME_UNITS: _Units = {"s": (1000, 1), "ms": (1, 1), "us": (1, 1000), "ns": (1, 10**6)}
_COORDINATE_UNITS: _Units = {"deg": (1, 1), "e5": (1, 10**5), "e6": (1, 10**6), "e7": (1, 10**7)}
_UNITS_BY_FIELD_SUFFIX: dict[str, _Units] = {
    "lat": _COORDINATE_UNITS,
    "lng": _COORDINATE_UNITS,
    "mps": {"m/s": (1, 1), "km/h": (1000, 3600), "mph": (1609.344, 3600), "knots": (1852, 3600), "cm/s": (1, 100)},
    "m": {"m": (1, 1), "cm": (1, 100), "km": (1000, 1), "ft": (0.3048, 1)},
    "s": {"s": (1, 1), "ms": (1, 1000), "min": (60, 1), "h": (3600, 1)},
}
_COORDINATE_ORDER_BY_POINT_FORMAT = {
    "geojson": ("lng", "lat"),
    "lat,lng": ("lat", "lng"),
    "lng,lat": ("lng", "lat"),
    "wkt": ("lng", "lat"),
    "wkb": ("lng", "lat"),
}
_DEBEZIUM_ENVELOPES = (("after",), ("payload", "after"))
_GENERATABLE_FIELDS = ("order_id", "request_id", "report_id")
# In a field's `values`: the target that skips the record, and the key that matches every unlisted value.
_SKIP = "skip"
_WILDCARD = "*"


def compile_table_mapping(
    table: str, config: MappingConfig, settings: Settings, extra_fields: Sequence[FieldDefinition]
) -> TableMapping:
    """Compile the section `table` of `config`, with defaults from `settings` and the table's declared `extra_fields`.

    Raises ValueError if it is invalid.
    """
    custom_section = getattr(config, table) if table in TABLE_NAMES else config.sources.get(table)
    is_custom = custom_section is not None
    section: SectionConfig = custom_section or SectionConfig()
    mapping_timezone = section.timezone or (config.timezone if is_custom else None)
    timezone = mapping_timezone or settings.timezone
    date_parser = FixedDateParser(order=section.dates or config.dates, year=settings.year)
    options = ConversionOptions(timezone_converter=_load_timezone(timezone), date_parser=date_parser)
    fields = get_event_fields(table) | WIDE_ROW_FIELDS.get(table, {})
    fields |= {field.name: build_extra_field(field.name, field.kind == "category") for field in extra_fields}
    rules = {name: FieldRule(field=field, paths=((name,),), options=options) for name, field in fields.items()}
    skip_rules = [compile_skip_rule(condition) for condition in section.skip]
    point_names = [f"{prefix}point" for prefix in get_coordinate_prefixes(table)]
    for name, entry in section.fields.items():
        field_config = entry if isinstance(entry, FieldConfig) else FieldConfig(source=entry)
        try:
            if name in point_names:
                rules |= _compile_point_rules(name.removesuffix("point"), field_config, rules, section)
            elif name in rules:
                rules[name] = _compile_field_rule(rules[name], field_config)
                skip_rules += _compile_value_skip_rules(rules[name], field_config)
            else:
                raise ValueError(_describe_unknown_field(name, [*rules, *point_names]))
        except ValueError as error:
            raise ValueError(f"`{table}.fields.{name}`: {error}") from None
    if section.topic and (table == OD_COUNTS_TABLE or any(rule.generated_id_prefix for rule in rules.values())):
        raise ValueError(f"`{table}.topic`: OD counts and generated ids are for files only")
    return TableMapping(
        table=table,
        rules=rules,
        date_parser=date_parser,
        skip_rules=tuple(skip_rules),
        envelopes=_DEBEZIUM_ENVELOPES if section.envelope == "debezium" else parse_paths(section.envelope),
        explode_path=parse_paths(section.explode)[0] if section.explode else None,
        column_names=tuple(section.columns),
        topic=section.topic,
        is_custom=is_custom,
        is_timezone_default=settings.is_timezone_default and not mapping_timezone,
    )


def _describe_unknown_field(name: str, known_names: list[str]) -> str:
    if suggestions := get_close_matches(name, known_names, n=1):
        return f"no such field; did you mean `{suggestions[0]}`?"
    return f"not one of {', '.join(known_names)}. Declare an extra field in the file that `features` names"


def _load_timezone(timezone: str) -> TimezoneConverter:
    try:
        return get_timezone_converter(timezone)
    except KeyError, ValueError, OSError:
        raise ValueError(f"`timezone` {timezone!r} is not an IANA name such as Europe/Berlin") from None


def _compile_field_rule(default_rule: FieldRule, config: FieldConfig) -> FieldRule:
    field = default_rule.field
    _validate_field_config(field, config)
    options = replace(
        default_rule.options,
        scale=get_unit_scale(field, config.unit) if config.unit else None,
        time_format=config.format or None,
    )
    if config.timezone:
        options = replace(options, timezone_converter=_load_timezone(config.timezone), has_local_epochs=True)
    if config.value is not None or config.generate:
        paths: tuple[FieldPath, ...] = ()
    else:
        paths = parse_paths(config.join or config.source) or default_rule.paths
    rule = FieldRule(
        field=field,
        paths=paths,
        options=options,
        is_explicit=True,
        is_column_optional=config.optional,
        is_joined=config.join is not None,
        generated_id_prefix=config.generate,
        value_map=_compile_value_map(field, config),
        null_tokens=normalize_tokens(config.null),
    )
    return rule if config.value is None else replace(rule, constant=rule.convert_value(config.value))


def _validate_field_config(field: FieldSpec, config: FieldConfig) -> None:
    if sum(source is not None for source in (config.source, config.join, config.value, config.generate)) > 1:
        raise ValueError("takes only one of `from`, `join`, `value` and `generate`")
    if (config.format or config.timezone) and field.kind != "time":
        raise ValueError("`format` and `timezone` apply only to times")
    if config.join and field.kind not in ("time", "id"):
        raise ValueError("`join` applies only to ids and times")
    if config.values and field.kind not in ("enum", "id"):
        raise ValueError("`values` applies only to ids, `type` and `answer`")
    if config.generate and (field.is_extra or field.name not in _GENERATABLE_FIELDS):
        raise ValueError(f"`generate` applies only to {', '.join(_GENERATABLE_FIELDS)}")
    if config.format and config.unit:
        raise ValueError("takes `unit` or `format`, not both")
    if config.format and not _is_valid_time_format(config.format):
        raise ValueError(
            "`format` must be a strptime pattern with a year, month and day, such as %d.%m.%Y %H:%M, "
            f"not {config.format!r}"
        )


def _is_valid_time_format(time_format: str) -> bool:
    """Return whether a date survives a round trip through `time_format`. `strptime` ignores the offset of %Z."""
    if "%Z" in time_format:
        return False
    sample = datetime(2024, 11, 23, 15, tzinfo=UTC)
    try:
        return datetime.strptime(sample.strftime(time_format), time_format).date() == sample.date()
    except ValueError, re.error:
        return False


def _compile_value_map(field: FieldSpec, config: FieldConfig) -> dict[str, str]:
    value_map = {normalize_token(source) or "": target for source, target in config.values.items() if target != _SKIP}
    if _WILDCARD in value_map:
        raise ValueError(f'"{_WILDCARD}" can only be "{_SKIP}"')
    for target in value_map.values():
        if field.allowed_values and target not in field.allowed_values:
            raise ValueError(f"{target!r} is not one of {', '.join(field.allowed_values)}, {_SKIP}")
    return value_map


def get_unit_scale(field: FieldSpec, unit: str) -> UnitScale:
    """Return the scale from `unit` to the canonical unit of `field`. Raises ValueError if it does not apply."""
    _, _, suffix = field.name.rpartition("_")
    units = _TIME_UNITS if field.kind == "time" else _UNITS_BY_FIELD_SUFFIX.get(suffix)
    if units is None:
        raise ValueError("has no unit")
    if unit not in units:
        raise ValueError(f"`unit` must be one of {', '.join(units)}, not {unit!r}")
    return UnitScale(*units[unit])


def _compile_point_rules(
    prefix: str, config: FieldConfig, rules: dict[str, FieldRule], section: SectionConfig
) -> dict[str, FieldRule]:
    """Expand the entry `<prefix>point` to the rules for `<prefix>lat` and `<prefix>lng`."""
    coordinate_order = _COORDINATE_ORDER_BY_POINT_FORMAT.get(config.format or "")
    if coordinate_order is None or config.source is None:
        formats = ", ".join(f'"{name}"' for name in _COORDINATE_ORDER_BY_POINT_FORMAT)
        raise ValueError(f"needs `from`, and a `format`: {formats}")
    coordinate_config = FieldConfig(source=config.source, unit=config.unit, null=config.null, optional=config.optional)
    point_rules = {}
    for index, coordinate in enumerate(coordinate_order):
        name = prefix + coordinate
        if name in section.fields:
            raise ValueError(f"`{name}` is given as well")
        rule = _compile_field_rule(rules[name], coordinate_config)
        if config.format == "geojson":
            point_rules[name] = replace(rule, paths=tuple((*path, "coordinates", str(index)) for path in rule.paths))
        else:
            point_rules[name] = rule.replace_options(coordinate_index=index, is_wkb=config.format == "wkb")
    return point_rules


def _compile_value_skip_rules(rule: FieldRule, config: FieldConfig) -> list[SkipRule]:
    """Return the skip rule, if any, for the entries of `values` whose target is "skip"."""
    skipped_tokens = normalize_tokens([source for source, target in config.values.items() if target == _SKIP])
    if not skipped_tokens:
        return []
    if _WILDCARD in skipped_tokens:
        known_tokens = frozenset({*(rule.value_map or ()), *rule.field.allowed_values})
        condition = SkipCondition(paths=rule.paths, not_in=known_tokens - skipped_tokens, is_optional=True)
    else:
        condition = SkipCondition(paths=rule.paths, is_in=skipped_tokens, is_optional=True)
    return [SkipRule((condition,), reason=f"{rule.label} has a value that the mapping skips")]
