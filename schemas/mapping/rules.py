"""A compiled mapping: the source of each canonical field, and the conditions under which records are skipped."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from curbcast.schemas.catalog import MISSING_VALUE_MESSAGE, WIDE_ROW_FIELDS, FieldSpec, get_event_fields
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.skip_rules import FieldPath, SkipCondition, SkipRule
from curbcast.schemas.timestamps import FixedDateParser
from curbcast.schemas.value_types import ConversionOptions, normalize_token
from curbcast.schemas.wrapped_values import unwrap_value

# The first step of a path into the Kafka record's key.
RECORD_KEY = "$key"
# The key under which an Avro record or a Protobuf message has the name of its type.
RECORD_NAME = "$record"


def is_array_index(step: str) -> bool:
    return step.removeprefix("-").isdecimal()


def normalize_column_name(name: str) -> str:
    """Return a form of `name` in which "Order ID", "orderId" and "order_id" are equal."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def format_join_part(value: Any) -> str | None:
    """Return the text that `value` contributes to a joined field, or None if it is missing or cannot be joined."""
    value = unwrap_value(value)
    if type(value) is float:
        return normalize_token(value)
    if value is None or type(value) in (bool, bytes, list, dict):
        return None
    return str(value) or None


@dataclass(frozen=True, kw_only=True)
class FieldRule:
    """How one canonical field is read. The first of `paths` that has a value is used, unless `is_joined`."""

    field: FieldSpec
    paths: tuple[FieldPath, ...]
    options: ConversionOptions
    # Whether the mapping names this field.
    is_explicit: bool = False
    is_column_optional: bool = False
    is_joined: bool = False
    constant: Any = None
    generated_id_prefix: str | None = None
    # From normalized source tokens to canonical values.
    value_map: dict[str, str] | None = None
    null_tokens: frozenset[str] = frozenset()

    @cached_property
    def label(self) -> str:
        """The field's name in error messages, with its source paths if they differ."""
        source = (" + " if self.is_joined else " or ").join(".".join(path) for path in self.paths)
        if source in ("", self.field.name):
            return f"`{self.field.name}`"
        return f"`{self.field.name}` (from `{source}`)"

    @property
    def missing_message(self) -> str:
        return f"{self.label} {MISSING_VALUE_MESSAGE}"

    @property
    def join_separator(self) -> str:
        return " " if self.field.kind == "time" else ":"

    def replace_options(self, **changes: Any) -> FieldRule:
        """Return a copy of this rule with `changes` applied to its conversion options."""
        return replace(self, options=replace(self.options, **changes))

    def join_values(self, values: Sequence[Any]) -> str | None:
        """Join one record's `values`, one for each path. Returns None if any of them is missing."""
        parts = [value if type(value) is str else format_join_part(value) or "" for value in values]
        return None if "" in parts else self.join_separator.join(parts)

    def is_null_value(self, value: Any) -> bool:
        """Return whether the mapping's `null` lists `value`."""
        return normalize_token(value) in self.null_tokens

    def convert_value(self, value: Any) -> Any:
        """Apply the mapping's `null` and `values` to `value`, then the field's conversion. Raises `BadRecord`."""
        if self.null_tokens and self.is_null_value(value):
            value = None
        if self.value_map and value is not None:
            value = self.value_map.get(normalize_token(value) or "", value)
        try:
            return self.field.convert_value(value, self.options)
        except BadRecord as error:
            reason = str(error)
        if self.value_map and reason != MISSING_VALUE_MESSAGE:
            reason += ", or a key of the mapping's `values`"
        raise BadRecord(f"{self.label} {reason}")


@dataclass(frozen=True, kw_only=True)
class TableMapping:
    """How one table or topic is read. `rules` covers the fields of event rows and wide rows, and the extra ones."""

    table: str
    rules: dict[str, FieldRule]
    # The configured date order and year. A file reader infers from the data what these leave open.
    date_parser: FixedDateParser
    skip_rules: tuple[SkipRule, ...] = ()
    envelopes: tuple[FieldPath, ...] = ()
    # The array that gives one row for each of its elements.
    explode_path: FieldPath | None = None
    # The names of the columns of a file that has no header.
    column_names: tuple[str, ...] = ()
    topic: str | None = None
    # Whether the mapping file has a section for this table.
    is_custom: bool = False
    # Whether neither the mapping nor a setting gives the section's time zone.
    is_timezone_default: bool = False

    @cached_property
    def extra_rules(self) -> list[FieldRule]:
        """The rules of the declared fields, sorted by name."""
        return [rule for rule in self.rules.values() if rule.field.is_extra]

    @cached_property
    def extra_only_paths(self) -> frozenset[FieldPath]:
        """The paths that nothing but `extra_rules` reads."""
        other_paths = [path for rule in self.rules.values() if not rule.field.is_extra for path in rule.paths]
        extra_paths = frozenset(path for rule in self.extra_rules for path in rule.paths)
        return extra_paths.difference(other_paths, self._list_skip_paths(), [self.explode_path])

    def get_rules(self, is_wide: bool) -> list[FieldRule]:
        """Return the built-in rules in catalog order, for wide rows if `is_wide`, and then `extra_rules`."""
        fields = WIDE_ROW_FIELDS[self.table] if is_wide else get_event_fields(self.table)
        return [*(self.rules[name] for name in fields), *self.extra_rules]

    def get_source_paths(self, is_wide: bool) -> list[FieldPath]:
        """Return every path that the skip rules and `get_rules(is_wide)` read."""
        return [path for rule in self.get_rules(is_wide) for path in rule.paths] + self._list_skip_paths()

    def get_required_skip_conditions(self) -> list[SkipCondition]:
        """Return the skip conditions whose field the source must have."""
        return [condition for rule in self.skip_rules for condition in rule.conditions if not condition.is_optional]

    @property
    def maps_wide_rows(self) -> bool:
        """Whether the mapping names a `<stage>_at` field, and neither `ts` nor `type`."""
        stage_fields = WIDE_ROW_FIELDS.get(self.table, {}).keys() - get_event_fields(self.table).keys()
        return any(self.rules[name].is_explicit for name in stage_fields) and not self.maps_event_rows

    @property
    def maps_event_rows(self) -> bool:
        """Whether the mapping names `ts` or `type`."""
        return any(name in self.rules and self.rules[name].is_explicit for name in ("ts", "type"))

    def _list_skip_paths(self) -> list[FieldPath]:
        return [path for rule in self.skip_rules for condition in rule.conditions for path in condition.paths]
