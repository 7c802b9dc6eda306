"""Proposes a mapping section from the column names and values of a sample, for the user to review.

An entry that the sample leaves uncertain is commented out, with the reason.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from curbcast.schemas.catalog import (
    EVENT_FIELDS,
    LIFECYCLE_STAGES,
    WIDE_ROW_FIELDS,
    FieldSpec,
    get_coordinate_prefixes,
    get_event_fields,
)
from curbcast.schemas.errors import escape_control_characters
from curbcast.schemas.mapping.column_matching import ColumnMatches, infer_value_map, match_columns
from curbcast.schemas.mapping.profiling import ColumnProfile, profile_columns
from curbcast.schemas.mapping.rules import RECORD_KEY, normalize_column_name
from curbcast.schemas.mapping.unit_inference import infer_unit
from curbcast.schemas.skip_rules import FieldPath

_MAX_LISTED_UNUSED_COLUMNS = 60
_MAX_EXPLODED_ROWS = 10_000
_POSITION_SAMPLE_SIZE = 100


def infer_mapping(
    table: str,
    records: list[dict[str, Any]],
    topic: str | None = None,
    timezone: str = "UTC",
    extra_names: Sequence[str] = (),
) -> str:
    """Return the TOML section for `table` that best fits the consecutive sample `records`.

    `topic` is the sample's topic, or None for a file. A record can have its Kafka key as text under `RECORD_KEY`.
    Times without a UTC offset are in `timezone`. `extra_names` are the table's declared fields.
    """
    lines = [f"[{table}]"]
    if topic:
        lines.append(f"topic = {_quote_string(topic)}")
    changes = [record.get("payload") or record for record in records]
    if all(type(change) is dict and {"op", "after"} <= change.keys() for change in changes):
        lines.append('envelope = "debezium"')
        records = [
            row | {RECORD_KEY: record.get(RECORD_KEY)}
            for record, change in zip(records, changes, strict=True)
            if type(row := _parse_row(change["after"])) is dict
        ]
    if table == "pings" and (array_key := _find_ping_array(records, timezone)):
        lines.append(f"explode = {_quote_path((array_key,))}")
        records = _explode_records(records, array_key)
    columns = profile_columns(records, timezone, is_file=topic is None)
    fields = get_event_fields(table)
    matches = match_columns(table, fields, columns)
    if table in LIFECYCLE_STAGES:
        wide_matches = match_columns(table, WIDE_ROW_FIELDS[table], columns)
        stage_count = sum(f"{stage}_at" in wide_matches.columns for stage in LIFECYCLE_STAGES[table])
        if stage_count > 1 or (stage_count and "type" not in matches.columns):
            fields = WIDE_ROW_FIELDS[table]
            matches = wide_matches
    lines += ["", f"[{table}.fields]", *_format_field_entries(table, fields, matches, topic)]
    used_columns = list(matches.columns.values())
    # A source's `id` is matched like a declared field, since a column with a similar name identifies something else.
    for name in (*fields.keys() & {"id"}, *extra_names):
        if column := _match_by_name(name, columns):
            lines.append(_format_entry(name, column, {}, uncertainty=None))
            used_columns.append(column)
        elif name != "id":
            lines.append(f'# {name} = "?"  # declared, and not found')
    if unused := [column.name for column in columns if column not in used_columns and column.name != RECORD_KEY]:
        lines.append(f"# Not used: {escape_control_characters(', '.join(unused[:_MAX_LISTED_UNUSED_COLUMNS]))}")
    return "\n".join(lines) + "\n"


def _match_by_name(name: str, columns: list[ColumnProfile]) -> ColumnProfile | None:
    """Return the only one of `columns` whose whole path, or else whose last step, is a spelling of `name`."""
    spelling = normalize_column_name(name)
    matches = [column for column in columns if normalize_column_name("".join(column.path)) == spelling]
    if not matches and name != "id":
        matches = [column for column in columns if normalize_column_name(column.path[-1]) == spelling]
    return matches[0] if len(matches) == 1 else None


def _find_ping_array(records: list[dict[str, Any]], timezone: str) -> str | None:
    """Return the only top-level key of `records` whose array elements have a position, if the records have none."""
    array_keys = {key for record in records for key, value in record.items() if _is_object_array(value)}
    if not array_keys or _has_position(records, timezone):
        return None
    keys = [key for key in array_keys if _has_position(_explode_records(records, key), timezone)]
    return keys[0] if len(keys) == 1 else None


def _is_object_array(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(element) is dict for element in value)


def _has_position(records: list[dict[str, Any]], timezone: str) -> bool:
    columns = profile_columns(records[:_POSITION_SAMPLE_SIZE], timezone, is_file=False)
    return not match_columns("pings", EVENT_FIELDS["pings"], columns).columns.keys().isdisjoint(("lat", "point"))


def _explode_records(records: list[dict[str, Any]], array_key: str) -> list[dict[str, Any]]:
    """Return the first elements of the arrays at `array_key`, each merged with the rest of its record."""
    rows = (
        record | {array_key: None} | element
        for record in records
        if _is_object_array(record.get(array_key))
        for element in record[array_key]
    )
    return list(islice(rows, _MAX_EXPLODED_ROWS))


def _parse_row(after: Any) -> Any:
    """Debezium's MongoDB connector writes `after` as JSON text."""
    with suppress(ValueError, TypeError, RecursionError):
        return msgspec.json.decode(after)
    return after


def _format_field_entries(
    table: str, fields: dict[str, FieldSpec], matches: ColumnMatches, topic: str | None
) -> Iterator[str]:
    columns = matches.columns
    # A point column is used unless both coordinates have their own column.
    point_prefixes = {
        prefix
        for prefix in get_coordinate_prefixes(table)
        if f"{prefix}point" in columns and not {f"{prefix}lat", f"{prefix}lng"} <= columns.keys()
    }
    for name, field in fields.items():
        if name.endswith("lat") and (prefix := name.removesuffix("lat")) in point_prefixes:
            yield _format_point_entry(f"{prefix}point", matches)
        elif name.endswith("lng") and name.removesuffix("lng") in point_prefixes:
            continue
        elif name in columns:
            yield _format_field_entry(field, matches)
        else:
            if name in matches.rejections:
                column, reason = matches.rejections[name]
                yield _format_entry(name, column, {}, uncertainty=reason)
            # A generated id cannot link an outcome event to its request.
            if name in ("request_id", "report_id") and not topic and "type" not in columns:
                yield f'{name} = {{ generate = "{table}" }}'
            elif name not in matches.rejections and (field.required or _is_required_by_start_event(table, name)):
                yield f'# {name} = "?"  # required, and not found'


def _is_required_by_start_event(table: str, name: str) -> bool:
    return name in ("assigned_at", "requested_at") or (table == "orders" and name in ("courier_id", "lat", "lng"))


def _format_field_entry(field: FieldSpec, matches: ColumnMatches) -> str:
    column = matches.columns[field.name]
    uncertainty = matches.uncertainties.get(field.name)
    if field.kind == "enum":
        return _format_entry(field.name, column, _build_value_options(field, column), uncertainty)
    inferred = infer_unit(field, matches.columns)
    options = {"unit": _quote_string(inferred.unit)} if inferred.unit else {}
    return _format_entry(field.name, column, options, uncertainty or inferred.uncertainty, inferred.remark)


def _build_value_options(field: FieldSpec, column: ColumnProfile) -> dict[str, str]:
    """Return the `values` option for the enum `field`, if `column` needs one."""
    default_target = "skip" if field.name == "type" else None
    pairs = [
        f'{_quote_string(source)} = "{target or default_target}"'
        for source, target in infer_value_map(field, column).items()
        if source != target and (target or default_target)
    ]
    return {"values": f"{{ {', '.join(pairs)} }}"} if pairs else {}


def _format_point_entry(name: str, matches: ColumnMatches) -> str:
    column = matches.columns[name]
    remark = "check the order" if column.point_format in ("lat,lng", "lng,lat") else None
    options = {"format": _quote_string(column.point_format or "")}
    return _format_entry(name, column, options, matches.uncertainties.get(name), remark)


def _format_entry(
    name: str, column: ColumnProfile, options: dict[str, str], uncertainty: str | None, remark: str | None = None
) -> str:
    """Return the line for the field `name`, as a comment if it has an `uncertainty`. `options` has TOML values."""
    source = _quote_path(column.path)
    if column.time_of_day_path:
        options = {"join": f"[{source}, {_quote_path(column.time_of_day_path)}]"} | options
    elif options:
        options = {"from": source} | options
    pairs = ", ".join(f"{key} = {value}" for key, value in options.items())
    entry = f"{name} = {{ {pairs} }}" if options else f"{name} = {source}"
    if uncertainty:
        return f"# {entry}  # unsure: {escape_control_characters(uncertainty)}"
    return f"{entry}  # {remark}" if remark else entry


def _quote_path(path: FieldPath) -> str:
    return _quote_string(".".join(step.replace(".", "\\.") for step in path))


def _quote_string(text: str) -> str:
    """Return `text` as a TOML basic string."""
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    escaped = "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)
    return f'"{escaped}"'
