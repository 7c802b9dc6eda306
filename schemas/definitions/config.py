"""The schema and the limits of a `features` file. docs/features.md describes each key.

Entries are untyped here and converted one at a time, because msgspec's error does not name a dict's key.
"""

import re
from difflib import get_close_matches
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from curbcast.schemas.settings import DAY
from curbcast.schemas.skip_rules import ConditionConfig

MAX_FIELDS_PER_TABLE = 64
MAX_SOURCES = 32
MAX_VIEWS = 100
MAX_AGGREGATIONS_PER_VIEW = 100
MAX_AGGREGATIONS = 1000
MAX_WINDOW_MS = 366 * DAY
DEFAULT_STEPS_PER_WINDOW = 60
# A week in minutes.
MAX_STEPS_PER_WINDOW = 10_080
ETA_MODEL_NAMES = ("pickup-eta", "delivery-eta", "trip-eta")

_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class DefinitionError(ValueError):
    """The entry at the dotted `key` violates `rule`."""

    def __init__(self, key: str, rule: str) -> None:
        super().__init__(f"`{key}`: {rule}" if key else rule)


class FieldConfig(Struct, forbid_unknown_fields=True):
    """The long form of a field. The short form is only its `type`."""

    type: str
    models: list[str] | None = None


class SourceConfig(Struct, forbid_unknown_fields=True):
    """An entry of `sources`."""

    fields: dict[str, Any] = {}


class AggregationConfig(Struct, forbid_unknown_fields=True):
    """An entry of a view's `aggregations`."""

    name: str
    function: str
    window: str
    field: str | None = None
    step: str | None = None
    q: Annotated[float, Meta(ge=0, le=1)] | None = None
    models: list[str] | None = None


class ViewConfig(Struct, forbid_unknown_fields=True):
    """An entry of `views`."""

    source: str
    aggregations: Annotated[list[Any], Meta(min_length=1, max_length=MAX_AGGREGATIONS_PER_VIEW)]
    event: str | None = None
    key: str | None = None
    skip: list[ConditionConfig] = []
    models: list[str] | None = None


class FileConfig(Struct, forbid_unknown_fields=True):
    """The whole file."""

    version: Literal[1] = 1
    fields: dict[str, Any] = {}
    sources: Annotated[dict[str, Any], Meta(max_length=MAX_SOURCES)] = {}
    views: Annotated[dict[str, Any], Meta(max_length=MAX_VIEWS)] = {}


def convert_entry[T: Struct](key: str, entry: object, config_type: type[T]) -> T:
    """Convert the TOML value `entry`, which is at `key`, to `config_type`. Raises `DefinitionError`."""
    if not isinstance(entry, dict):
        raise DefinitionError(key, f"must be a table, not {entry!r}")
    for name in entry:
        validate_choice(f"{key}.{name}".removeprefix("."), name, config_type.__struct_fields__)
    try:
        return msgspec.convert(entry, config_type)
    except msgspec.ValidationError as error:
        rule, _, path = str(error).partition(" - at `$")
        raise DefinitionError((key + path.removesuffix("`")).removeprefix("."), rule) from None


def validate_choice(key: str, value: str, choices: tuple[str, ...]) -> None:
    """Raise `DefinitionError` for `key` unless `value` is one of `choices`."""
    if value not in choices:
        hint = "".join(f"; did you mean `{match}`?" for match in get_close_matches(value, choices, n=1))
        raise DefinitionError(key, f"{value!r} is not one of {', '.join(choices) or '(none)'}{hint}")


def validate_name(key: str, name: str) -> None:
    """Raise `DefinitionError` for `key` unless `name` is safe in a column name, a topic name and a Redis key."""
    if not _NAME_PATTERN.fullmatch(name):
        rule = "1 to 64 ASCII letters, digits, underscores and dashes, and starts with a letter or an underscore"
        raise DefinitionError(key, f"a name has {rule}, unlike {name!r}")


def parse_model_names(key: str, names: list[str] | None) -> tuple[str, ...] | None:
    """Validate `names`, the `models` of the entry at `key`."""
    for name in names or ():
        validate_choice(f"{key}.models", name, ETA_MODEL_NAMES)
    return None if names is None else tuple(names)
