"""Loads mappings: TOML files that describe a fleet's own topics, columns and values."""

import tomllib
from pathlib import Path
from typing import Any

import msgspec

from curbcast.schemas.catalog import TABLE_NAMES
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.mapping.compiler import compile_table_mapping
from curbcast.schemas.mapping.config import FieldConfig, MappingConfig
from curbcast.schemas.mapping.rules import TableMapping
from curbcast.schemas.settings import Settings
from curbcast.schemas.skip_rules import SourceNames

BUILTIN_MAPPINGS = {path.stem: path for path in sorted(Path(__file__).with_name("builtin").glob("*.toml"))}


def load_table_mappings(settings: Settings) -> dict[str, TableMapping]:
    """Return the mapping of each table and declared source under `settings`. One without a section is native."""
    if settings.mapping is None:
        return build_native_mappings(settings)
    return parse_table_mappings(read_mapping_text(settings.mapping), settings, settings.mapping)


def build_native_mappings(settings: Settings) -> dict[str, TableMapping]:
    """Return the mapping of each table for data that uses the canonical field names."""
    return _compile_mappings(MappingConfig(), settings)


def read_mapping_text(name: str) -> str:
    """Return the TOML of the built-in mapping `name`, or else of the file at that path."""
    try:
        return BUILTIN_MAPPINGS.get(name, Path(name)).read_text("utf-8-sig")
    except FileNotFoundError:
        raise CurbcastError(f"the mapping {name} is neither a file nor one of {', '.join(BUILTIN_MAPPINGS)}") from None
    except UnicodeDecodeError:
        raise CurbcastError(f"the mapping {name} is not UTF-8 text") from None


def parse_table_mappings(text: str, settings: Settings, name: str) -> dict[str, TableMapping]:
    """Compile the TOML `text` to a mapping for each table. Raises a `CurbcastError` that mentions `name`."""
    try:
        document = _normalize_sections(tomllib.loads(text), load_feature_definitions(settings).source_names)
        _validate_field_entries(document)
        config = msgspec.convert(document, MappingConfig)
        table_mappings = _compile_mappings(config, settings)
    except tomllib.TOMLDecodeError as error:
        raise CurbcastError(f"the mapping {name} is not valid TOML: {error}") from None
    except (ValueError, RecursionError) as error:
        raise CurbcastError(f"the mapping {name}: {str(error).replace('`$.', '`')}") from None
    if not any(table_mapping.is_custom for table_mapping in table_mappings.values()):
        raise CurbcastError(f"the mapping {name} has none of the sections {', '.join(table_mappings)}")
    return table_mappings


def _compile_mappings(config: MappingConfig, settings: Settings) -> dict[str, TableMapping]:
    definitions = load_feature_definitions(settings)
    tables = (*TABLE_NAMES, *definitions.source_names)
    return {table: compile_table_mapping(table, config, settings, definitions.get_fields(table)) for table in tables}


def _normalize_sections(document: dict[str, Any], source_names: tuple[str, ...]) -> dict[str, Any]:
    """Return `document` with underscores in its keys, and with the sections of `source_names` under `sources`."""
    sources = document.pop("sources", {})
    if not isinstance(sources, dict):
        raise ValueError("`sources` must be a table")
    for name in sources:
        if name not in source_names or name in document:
            raise ValueError(f"`sources.{name}`: the `features` file must declare the source, and it takes one section")
    sources |= {name: document.pop(name) for name in source_names if name in document}
    return {key.replace("-", "_"): value for key, value in document.items()} | {"sources": sources}


def _validate_field_entries(document: dict[str, Any]) -> None:
    """Validate each entry separately, because msgspec's error for a whole dict does not name the key."""
    sections = {table: document.get(table) for table in TABLE_NAMES} | document["sources"]
    for table, section in sections.items():
        fields = section.get("fields") if isinstance(section, dict) else None
        if not isinstance(fields, dict):
            continue
        for name, entry in fields.items():
            try:
                msgspec.convert(entry, SourceNames | FieldConfig)
            except ValueError as error:
                raise ValueError(f"`{table}.fields.{name}`: {error}") from None
