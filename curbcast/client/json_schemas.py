"""Generates the JSON Schemas of the public topics. Run this module to rewrite the files in `schemas/json/`."""

import json
from pathlib import Path
from typing import Any

import msgspec

from curbcast.client.predictions import OUTPUT_RECORD_TYPES
from curbcast.schemas.catalog import EVENT_FIELDS, TABLE_TOPICS, FieldSpec
from curbcast.schemas.events import EXTRAS_KEY, INPUT_TOPICS, MAX_TIMESTAMP_MS, MIN_TIMESTAMP_MS

SCHEMA_DIRECTORY = Path(__file__).parents[1] / "schemas" / "json"
_JSON_SCHEMA_DIALECT = "https://json-schema.org/draft/2020-12/schema"

type JsonSchema = dict[str, Any]


def render_schema_files() -> dict[str, str]:
    """Return the text of each schema file, by file name."""
    record_types: dict[str, type] = {**INPUT_TOPICS, **OUTPUT_RECORD_TYPES}
    schemas = {topic: _build_record_schema(topic, record_type) for topic, record_type in record_types.items()}
    for table, topic in TABLE_TOPICS.items():
        properties = schemas[topic]["properties"]
        properties.pop(EXTRAS_KEY, None)
        properties |= {
            name: _widen_field_schema(field, properties[name]) for name, field in EVENT_FIELDS[table].items()
        }
    schemas[TABLE_TOPICS["orders"]] |= {
        "if": _require_event_type("assigned"),
        "then": _require_fields("courier_id", "lat", "lng"),
    }
    endpoint_schemas = [
        {"anyOf": [_require_fields(f"{end}_lat", f"{end}_lng"), _require_fields(f"{end}_zone")]}
        for end in ("origin", "dest")
    ]
    schemas[TABLE_TOPICS["trips"]] |= {
        "if": _require_event_type("completed", "cancelled"),
        "else": {"allOf": endpoint_schemas},
    }
    return {f"{name}.schema.json": json.dumps(schema, indent=2) + "\n" for name, schema in schemas.items()}


def _build_record_schema(topic: str, record_type: type) -> JsonSchema:
    _, components = msgspec.json.schema_components([record_type])
    return {"$schema": _JSON_SCHEMA_DIALECT, **components[record_type.__name__], "title": topic}


def _widen_field_schema(field: FieldSpec, canonical_schema: JsonSchema) -> JsonSchema:
    """Extend `canonical_schema`, which describes the decoded value, with the other forms that the decoder accepts."""
    forms = [form for form in canonical_schema.get("anyOf", [canonical_schema]) if form != {"type": "null"}]
    if field.kind == "id":
        forms.append({"type": "integer"})
    elif field.kind == "time":
        description = f"epoch milliseconds, or epoch seconds if below {MIN_TIMESTAMP_MS}"
        forms = [
            {
                "type": "number",
                "minimum": MIN_TIMESTAMP_MS // 1000,
                "maximum": MAX_TIMESTAMP_MS,
                "description": description,
            },
            {"type": "string", "pattern": "^[0-9]{4}-?[0-9]{2}-?[0-9]{2}", "description": "ISO 8601"},
        ]
    if not field.required:
        forms.append({"type": "null"})
    return forms[0] if len(forms) == 1 else {"anyOf": forms}


def _require_event_type(*event_types: str) -> JsonSchema:
    return {"properties": {"type": {"enum": list(event_types)}}, "required": ["type"]}


def _require_fields(*names: str) -> JsonSchema:
    return {"required": list(names), "properties": {name: {"not": {"type": "null"}} for name in names}}


if __name__ == "__main__":
    SCHEMA_DIRECTORY.mkdir(exist_ok=True)
    for file_name, text in render_schema_files().items():
        (SCHEMA_DIRECTORY / file_name).write_text(text)
