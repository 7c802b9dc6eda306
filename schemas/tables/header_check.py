"""Checks a file's columns against a mapping: which row layout the file has, and which required columns it lacks."""

from difflib import get_close_matches

from curbcast.schemas.catalog import (
    LIFECYCLE_STAGES,
    TABLE_NAMES,
    TABLE_TOPICS,
    format_table_option,
    get_coordinate_prefixes,
    get_event_fields,
    get_event_time_fields,
    get_start_event_fields,
)
from curbcast.schemas.events import KEY_FIELDS
from curbcast.schemas.mapping.rules import FieldRule, TableMapping
from curbcast.schemas.tables.table_file import TableFile

_MAX_LISTED_COLUMNS = 40
_MAX_LISTED_NAME_LENGTH = 40
_MIN_SUGGESTION_SIMILARITY = 0.85


def has_source_columns(file: TableFile, rule: FieldRule) -> bool:
    """Return whether `file` has the columns that `rule` needs."""
    if rule.is_joined or not rule.paths:
        return all(map(file.has_column, rule.paths))
    return any(map(file.has_column, rule.paths))


def has_wide_rows(file: TableFile, table_mapping: TableMapping) -> bool:
    """Return True if each row of `file` is a whole order or trip, and False if it is one event."""
    if table_mapping.table not in LIFECYCLE_STAGES:
        return False
    rules = table_mapping.rules
    stage_rules = [rules[f"{stage}_at"] for stage in LIFECYCLE_STAGES[table_mapping.table]]
    has_start_time = has_source_columns(file, stage_rules[0])
    has_event_time = has_source_columns(file, rules["ts"])
    if table_mapping.maps_event_rows and not any(rule.is_explicit for rule in stage_rules):
        return has_start_time and not has_event_time
    if has_start_time or not has_event_time or table_mapping.maps_wide_rows:
        return True
    return any(has_source_columns(file, rule) for rule in stage_rules) and not has_source_columns(file, rules["type"])


def find_missing_fields(file: TableFile, table_mapping: TableMapping) -> list[FieldRule]:
    """Return the rules of the required fields for which `file` has no column."""
    table = table_mapping.table
    rules = table_mapping.rules
    is_wide = has_wide_rows(file, table_mapping)
    required_names = [rule.field.name for rule in table_mapping.get_rules(is_wide) if rule.field.required]
    if is_wide:
        required_names.append(f"{LIFECYCLE_STAGES[table][0]}_at")
    # A JSON event log can start with outcomes only, so its first lines may lack the fields of a start event.
    if is_wide or file.is_csv:
        if table == "orders":
            required_names += ["courier_id", "lat", "lng"]
        elif table == "trips":
            for prefix in get_coordinate_prefixes(table):
                if not has_source_columns(file, rules[f"{prefix}zone"]):
                    required_names += [f"{prefix}lat", f"{prefix}lng"]
    return [rule for name, rule in rules.items() if name in required_names and not has_source_columns(file, rule)]


def has_outcomes_only(file: TableFile, table_mapping: TableMapping) -> bool:
    """Return whether `file` has the columns of outcomes, so that another file can supply its start events."""
    table = table_mapping.table
    if table not in LIFECYCLE_STAGES:
        return False
    present_names = {
        name for name, rule in table_mapping.rules.items() if rule.paths and has_source_columns(file, rule)
    }
    if KEY_FIELDS[TABLE_TOPICS[table]] not in present_names:
        return False
    if not has_wide_rows(file, table_mapping):
        return "ts" in present_names and has_source_columns(file, table_mapping.rules["type"])
    start_time, *outcome_times = get_event_time_fields(table)
    has_start_fields = not present_names.isdisjoint([start_time, *get_start_event_fields(table)])
    return not has_start_fields and not present_names.isdisjoint(outcome_times)


def describe_missing_fields(file: TableFile, table: str, missing_rules: list[FieldRule]) -> str:
    """Return the error message for a `file` of `table` that lacks the columns of `missing_rules`."""
    option = format_table_option(table)
    first_rule = missing_rules[0]
    labels = ", ".join(rule.label for rule in missing_rules)
    if table == "trips" and first_rule.field.kind == "number":
        labels += " (or zone ids in place of the points)"
    names = [name[:_MAX_LISTED_NAME_LENGTH] for name in file.column_names if name]
    unknown_names = [name for name in names if name not in get_event_fields(table)]
    similar_names = get_close_matches(first_rule.paths[0][0], unknown_names, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    separator = " " if table in TABLE_NAMES else "="
    suggestion = f"Did you mean `{similar_names[0]}`? " if similar_names else ""
    return (
        f"{option} {file.path} has no column for {labels}.\n"
        f"Its columns: {', '.join(names[:_MAX_LISTED_COLUMNS]) or 'none'}\n"
        f"{suggestion}`curbcast mapping {option}{separator}FILE` proposes a --mapping for another layout."
    )
