"""The schema of a mapping file. docs/mappings.md describes each key."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from curbcast.schemas.skip_rules import ConditionConfig, Scalar, SourceName, SourceNames
from curbcast.schemas.timestamps import DateOrder


class FieldConfig(Struct, forbid_unknown_fields=True):
    """An entry of a section's `fields`."""

    source: SourceNames | None = field(name="from", default=None)
    join: Annotated[list[SourceName], Meta(min_length=2)] | None = None
    value: str | int | float | None = None
    generate: Annotated[str, Meta(min_length=1, max_length=40)] | None = None
    unit: str | None = None
    format: str | None = None
    timezone: str | None = None
    values: dict[str, str] = {}
    null: list[Scalar] = []
    optional: bool = False


class SectionConfig(Struct, forbid_unknown_fields=True):
    """The section of one table."""

    topic: Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,249}$")] | None = None
    envelope: SourceName | None = None
    explode: SourceName | None = None
    columns: list[str] = []
    timezone: str | None = None
    dates: DateOrder | None = None
    skip: list[ConditionConfig] = []
    fields: dict[str, SourceNames | FieldConfig] = {}


class MappingConfig(Struct, forbid_unknown_fields=True):
    """The whole file. `timezone` and `dates` are defaults for the sections."""

    version: Literal[1] = 1
    timezone: str | None = None
    dates: DateOrder | None = None
    pings: SectionConfig | None = None
    orders: SectionConfig | None = None
    trips: SectionConfig | None = None
    reports: SectionConfig | None = None
    od_counts: SectionConfig | None = None
    # The sections of declared sources. In the file, each may also be at the top level.
    sources: dict[str, SectionConfig] = {}
