"""Skip conditions, which mappings and views share: their form in a TOML file, and the compiled predicates."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from curbcast.schemas.value_types import normalize_token, parse_number

# The steps into a nested record. An integer step is an array index, from the end if it is negative.
type FieldPath = tuple[str, ...]
Scalar = str | int | float | bool
SourceName = Annotated[str, Meta(min_length=1, max_length=1000)]
SourceNames = SourceName | Annotated[list[SourceName], Meta(min_length=1)]


class ConditionConfig(Struct, forbid_unknown_fields=True):
    """An entry of the `skip` of a mapping's section or of a view."""

    source: SourceNames = field(name="field")
    is_in: Scalar | list[Scalar] | None = field(name="is", default=None)
    is_not: Scalar | list[Scalar] | None = None
    below: float | None = None
    above: float | None = None
    missing: bool | None = None
    and_conditions: list[ConditionConfig] = field(name="and", default=[])
    reason: str | None = None
    optional: bool = False


@dataclass(frozen=True, kw_only=True)
class SkipCondition:
    """A predicate on the first value found at `paths`. A missing value matches only if `missing` is True."""

    paths: tuple[FieldPath, ...]
    is_in: frozenset[str] | None = None
    not_in: frozenset[str] | None = None
    below: float | None = None
    above: float | None = None
    missing: bool | None = None
    # Whether a source may lack all of `paths`.
    is_optional: bool = False

    @property
    def label(self) -> str:
        return " or ".join(f"`{'.'.join(path)}`" for path in self.paths)

    def matches_value(self, value: Any) -> bool:
        token = normalize_token(value)
        if token is None:
            return bool(self.missing)
        if self.missing:
            return False
        if self.below is not None or self.above is not None:
            number = parse_number(value)
            if number is None:
                return False
            if self.below is not None and number >= self.below:
                return False
            if self.above is not None and number <= self.above:
                return False
        return (self.is_in is None or token in self.is_in) and (self.not_in is None or token not in self.not_in)


@dataclass(frozen=True)
class SkipRule:
    """Skips the records that match all `conditions`, and counts them under `reason`."""

    conditions: tuple[SkipCondition, ...]
    reason: str


def parse_paths(names: str | list[str] | None) -> tuple[FieldPath, ...]:
    """Split each of `names` at the dots that are not escaped with a backslash."""
    names = [names] if isinstance(names, str) else names or []
    return tuple(tuple(step.replace("\\.", ".") for step in re.split(r"(?<!\\)\.", name)) for name in names)


def normalize_tokens(values: Any) -> frozenset[str]:
    """Return the token of each of `values`, which is a list or one value."""
    values = values if isinstance(values, list) else [values]
    return frozenset(normalize_token(value) or "" for value in values)


def compile_skip_rule(config: ConditionConfig) -> SkipRule:
    """Compile `config` and its `and` conditions. Raises ValueError if one of them has no operator."""
    first_path = parse_paths(config.source)[0]
    reason = config.reason or f"the mapping's `skip` on `{'.'.join(first_path)}`"
    return SkipRule(tuple(_flatten_conditions(config)), reason)


def _flatten_conditions(config: ConditionConfig) -> Iterator[SkipCondition]:
    if all(operand is None for operand in (config.is_in, config.is_not, config.below, config.above, config.missing)):
        raise ValueError("each `skip` needs `is`, `is_not`, `below`, `above` or `missing`")
    yield SkipCondition(
        paths=parse_paths(config.source),
        is_in=None if config.is_in is None else normalize_tokens(config.is_in),
        not_in=None if config.is_not is None else normalize_tokens(config.is_not),
        below=config.below,
        above=config.above,
        missing=config.missing,
        is_optional=config.optional,
    )
    for nested_config in config.and_conditions:
        yield from _flatten_conditions(nested_config)
