"""Deserializes Avro payloads with the writer's schema."""

import json
import secrets
from collections.abc import Callable
from functools import cache, cached_property, partial
from io import BytesIO
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from curbcast.schemas.errors import BadRecord
from curbcast.schemas.mapping.rules import RECORD_NAME

# fastavro's readers of logical types are global, so the lenient ones are registered under names with this prefix.
_LENIENT_PREFIX = "curbcast."
_MARKER = secrets.token_bytes(8)
_PREFIX_FIELD = "curbcast.prefix"


class AvroReader:
    """Deserializes payloads of the registry's `schema`, whose references it fetches with the registry `client`."""

    def __init__(self, schema: Any, client: Any) -> None:
        self._named_schemas: dict[str, Any] = {}
        self._branches, self._definition = _parse_schema(schema, client, self._named_schemas, visited_references=set())

    def __call__(self, payload: bytes) -> Any:
        stream = BytesIO(payload)
        branch_index: Any = fastavro.schemaless_reader(stream, "long") if type(self._definition) is list else 0
        name, wrapper_schema = self._branches[branch_index]
        value = _read_wrapped_value(stream, wrapper_schema)
        if type(value) is dict:
            value[RECORD_NAME] = name
        return value

    def read_records(self, records: list[bytes], header: bytes) -> list[Any] | None:
        """Deserialize `records` in one call, as an Avro array, or return None if they must be read one by one.

        Each item starts with a random marker and `header`. So finding all of them proves that each record has this
        schema, and that none was read with its neighbour's bytes.
        """
        if type(self._definition) is not dict or self._definition["type"] != "record":
            return None
        prefix = _MARKER + header
        separator = _encode_long(len(prefix)) + _MARKER
        data = separator.join([_encode_long(len(records)), *records]) + _encode_long(0)
        if data.count(prefix) != len(records):
            return None
        try:
            values: list[Any] = _read_wrapped_value(BytesIO(data), self._batch_schema)
        except Exception:
            # fastavro raises many exception types for a payload that is truncated or has another schema.
            return None
        if [value.pop(_PREFIX_FIELD) for value in values] != [prefix] * len(records):
            return None
        name, _ = self._branches[0]
        for value in values:
            value[RECORD_NAME] = name
        return values

    @cached_property
    def _batch_schema(self) -> Any:
        # The name changes, so that a recursive field still refers to the record without the prefix.
        item_type = self._definition | {
            "name": f"{self._definition['name']}WithPrefix",
            "fields": [{"name": _PREFIX_FIELD, "type": "bytes"}, *self._definition["fields"]],
        }
        _, wrapper_schema = _wrap_branch({"type": "array", "items": item_type}, dict(self._named_schemas))
        return wrapper_schema


@cache
def _encode_long(value: int) -> bytes:
    stream = BytesIO()
    fastavro.schemaless_writer(stream, "long", value)
    return stream.getvalue()


def _read_wrapped_value(stream: BytesIO, wrapper_schema: Any) -> Any:
    wrapper: Any = fastavro.schemaless_reader(stream, wrapper_schema, handle_unicode_errors="backslashreplace")
    return wrapper["value"]


def _parse_schema(
    schema: Any, client: Any, named_schemas: dict[str, Any], visited_references: set[str]
) -> tuple[dict[int, tuple[str, Any]], Any]:
    """Return the name and wrapper schema of each top-level type of `schema` by index, and its definition."""
    for reference in schema.references or ():
        if reference.name not in visited_references:
            visited_references.add(reference.name)
            referenced = client.get_version(reference.subject, reference.version, deleted=True)
            _parse_schema(referenced.schema, client, named_schemas, visited_references)
    try:
        definition = json.loads(schema.schema_str, object_hook=_relax_definition)
        is_union = type(definition) is list
        branches = [_wrap_branch(branch, named_schemas) for branch in (definition if is_union else [definition])]
    except Exception as error:
        raise BadRecord("the record's Avro schema cannot be parsed") from error
    return dict(enumerate(branches)), definition


def _wrap_branch(definition: Any, named_schemas: dict[str, Any]) -> tuple[str, Any]:
    """Return the unqualified name of `definition`, and a record schema with it as the only field.

    The wrapper has the same binary encoding. fastavro resolves a reference only inside a record.
    """
    full_name = definition.get("name", "") if type(definition) is dict else definition
    wrapper = {"type": "record", "name": "CurbcastWrapper", "fields": [{"name": "value", "type": definition}]}
    return full_name.rpartition(".")[2], fastavro.parse_schema(wrapper, named_schemas)


def _relax_definition(definition: dict[str, Any]) -> dict[str, Any]:
    """Select the lenient reader for a logical type, and drop the default, which is never read but is validated."""
    definition.pop("default", None)
    if "logicalType" in definition:
        definition["logicalType"] = f"{_LENIENT_PREFIX}{definition['logicalType']}"
    return definition


def _read_logical_value(read_strictly: Callable[..., Any], data: Any, writer_schema: Any, reader_schema: Any) -> Any:
    """Return `data` as its logical type. If it has no such value, the field's conversion decides, if it is mapped."""
    try:
        return read_strictly(data, writer_schema, reader_schema)
    except ValueError, ArithmeticError, LookupError:
        # A 32-bit count of days would be taken for epoch seconds.
        return f"{data} days" if writer_schema["type"] == "int" else data


def _register_lenient_readers() -> None:
    for key, read_strictly in list(LOGICAL_READERS.items()):
        base_type, _, logical_type = key.partition("-")
        LOGICAL_READERS[f"{base_type}-{_LENIENT_PREFIX}{logical_type}"] = partial(_read_logical_value, read_strictly)


_register_lenient_readers()
