"""Extracts columns from a batch of records by path, without materializing the records' other fields."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from math import isfinite
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from curbcast.schemas.decoding.connect_json import DECIMAL_MARKER, PAYLOAD_KEY, decode_connect_decimals
from curbcast.schemas.decoding.limits import TOO_DEEP_MESSAGE, find_limit_violation, is_batch_within_limits
from curbcast.schemas.decoding.schema_registry import MAGIC_BYTES, RegistryDeserializer
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.mapping.rules import is_array_index
from curbcast.schemas.skip_rules import FieldPath

type Column = list[Any]

# Only these array items get Struct fields, because the common array is a coordinate pair.
_PAIR_INDEXES = ("0", "1")
# For more fields, one pass that flattens the rows is faster than a pass for each field.
_MAX_SEPARATELY_READ_FIELDS = 2


class ExtractedColumns(msgspec.Struct):
    """A column for each path, and the unreadable records as (index, reason).

    `record_indexes` holds each row's record index. It is None if every record gave a row.
    """

    columns: dict[FieldPath, Column]
    row_count: int
    record_indexes: list[int] | None
    errors: list[tuple[int, str]]

    def get_record_indexes(self) -> Sequence[int]:
        """Return each row's record index."""
        return range(self.row_count) if self.record_indexes is None else self.record_indexes


class _Projection:
    """One nesting level of a record, as a generated Struct that has only the keys or items on `paths`."""

    def __init__(self, paths: Collection[FieldPath], is_array: bool = False) -> None:
        self._subpaths: dict[str, list[FieldPath]] = {index: [] for index in _PAIR_INDEXES} if is_array else {}
        for path in paths:
            self._subpaths.setdefault(path[0], []).append(path[1:])
        self._children: dict[str, _Projection] = {}
        for key, subpaths in self._subpaths.items():
            next_steps = {subpath[0] if subpath else "" for subpath in subpaths}
            is_pair = next_steps <= set(_PAIR_INDEXES)
            if next_steps and (is_pair or all(map(_is_valid_struct_key, next_steps))):
                self._children[key] = _Projection(subpaths, is_array=is_pair)
        keys = {f"f{index}": key for index, key in enumerate(self._subpaths)}
        fields = [
            (attribute, self._children[key].struct_type | None if key in self._children else Any, None)
            for attribute, key in keys.items()
        ]
        self.struct_type: Any = msgspec.defstruct("Row", fields, rename=keys, array_like=is_array, gc=False)
        self._empty_row = self.struct_type()

    def transpose_rows(self, rows: Column) -> dict[FieldPath, Column]:
        """Return the column at each path of `rows`, which are instances of `struct_type` or None."""
        try:
            field_columns = self._read_fields(rows)
        except TypeError, AttributeError:
            field_columns = self._read_fields([row or self._empty_row for row in rows])
        columns: dict[FieldPath, Column] = {}
        for column, (key, subpaths) in zip(field_columns, self._subpaths.items(), strict=True):
            if key in self._children:
                nested_columns = self._children[key].transpose_rows(column)
            else:
                nested_columns = {subpath: get_nested(column, subpath) for subpath in subpaths}
            columns |= {(key, *subpath): values for subpath, values in nested_columns.items()}
        return columns

    def _read_fields(self, rows: Column) -> list[Column]:
        """Return the column of each field of `rows`, without a Python loop over them."""
        attributes = self.struct_type.__struct_fields__
        if len(attributes) <= _MAX_SEPARATELY_READ_FIELDS:
            return [list(map(attrgetter(attribute), rows)) for attribute in attributes]
        flat_values = list(chain.from_iterable(map(msgspec.structs.astuple, rows)))
        return [flat_values[index :: len(attributes)] for index in range(len(attributes))]


def _is_valid_struct_key(step: str) -> bool:
    """Return whether `step` is an object key that msgspec accepts as a field's encoded name."""
    return bool(step) and not is_array_index(step) and step.isprintable() and not {'"', "\\"} & set(step)


def get_nested(column: Column, path: FieldPath) -> Column:
    """Return the value at `path` in each of the dicts or lists of `column`, or None where there is none."""
    for step in path:
        index = int(step) if is_array_index(step) else None
        column = [_get_child(value, step, index) for value in column]
    return column


def _get_child(value: Any, key: str, index: int | None) -> Any:
    if type(value) is dict:
        return value.get(key)
    return value[index] if type(value) is list and index is not None and -len(value) <= index < len(value) else None


def parse_json_text(value: Any) -> Any:
    """Return the parsed `value` if it is text, or None if that text is not JSON. Any other `value` is unchanged."""
    if type(value) is not str:
        return value
    try:
        encoded = _prepare_json(value.encode())
        return decode_connect_decimals(encoded) or msgspec.json.decode(encoded)
    except ValueError, RecursionError:
        return None


class FieldExtractor:
    """Extracts `paths` from records.

    With `envelopes`, the paths start inside the first envelope that a record has. A null envelope is a deletion. An
    envelope may be JSON text, as Debezium's MongoDB connector writes it.
    """

    def __init__(self, paths: Iterable[FieldPath], envelopes: Sequence[FieldPath] = ()) -> None:
        unique_paths = dict.fromkeys(paths)
        self._projection = _Projection(unique_paths)
        self._envelopes = envelopes
        row_type = self._projection.struct_type
        self._reads_connect_payload = any(path[0] == PAYLOAD_KEY for path in envelopes or unique_paths)
        # A batch is decoded at once only if none of its envelopes is text.
        batch_record_type = _build_envelope_type(envelopes, row_type) if envelopes else row_type
        self._batch_type: Any = list[batch_record_type]  # type: ignore[valid-type]
        self._decode_batch_record = msgspec.json.Decoder(batch_record_type).decode
        self._record_type = _build_envelope_type(envelopes, row_type | str) if envelopes else row_type
        self._decode_record_json = msgspec.json.Decoder(self._record_type).decode
        self._decode_row_json = msgspec.json.Decoder(row_type).decode
        self._envelope_attributes = [_get_attribute_path(envelope, envelopes) for envelope in envelopes]

    def extract_columns(self, values: list[Any], registry: RegistryDeserializer | None = None) -> ExtractedColumns:
        """Extract the columns of the record `values`. Tombstones and deletions give no row.

        `registry` converts a schema registry record to JSON bytes or to Python values.
        """
        try:
            if rows := self._decode_batch(values, registry):
                return ExtractedColumns(self._projection.transpose_rows(rows), len(rows), None, [])
        except ValueError, TypeError, RecursionError:
            pass
        rows = []
        record_indexes = []
        errors = []
        for index, value in enumerate(values):
            try:
                if value is not None and (row := self._decode_record(value, registry)) is not None:
                    rows.append(row)
                    record_indexes.append(index)
            except BadRecord as error:
                errors.append((index, str(error)))
        return ExtractedColumns(self._projection.transpose_rows(rows), len(rows), record_indexes, errors)

    def _decode_batch(self, values: list[bytes], registry: RegistryDeserializer | None) -> Column:
        """Return a row for each of `values`, or no rows if they must be decoded one by one."""
        if registry and values and values[0] and (deserialized := registry.deserialize_batch(values)):
            records = msgspec.convert(deserialized, self._batch_type)
        elif is_batch_within_limits(values):
            records = list(map(self._decode_batch_record, values))
        else:
            return []
        rows = self._unwrap_first_envelopes(records) if self._envelopes else records
        if rows and self._envelopes and self._envelopes[0][0] != PAYLOAD_KEY:
            return rows
        if self._reads_connect_payload and DECIMAL_MARKER in b"".join(values):
            return []
        if rows:
            return rows
        rows = list(map(self._unwrap_envelope, records))
        return rows if all(rows) else []

    def _unwrap_first_envelopes(self, records: Column) -> Column:
        """Return the first envelope of all `records` without a Python loop, or no rows if one of them lacks it."""
        with suppress(AttributeError):
            if all(rows := list(map(attrgetter(".".join(self._envelope_attributes[0])), records))):
                return rows
        return []

    def _decode_record(self, value: Any, registry: RegistryDeserializer | None) -> Any:
        try:
            if registry and value.startswith(MAGIC_BYTES):
                value = registry.deserialize_record(value)
            if type(value) is not bytes:
                record = msgspec.convert(value, self._record_type)
            else:
                value = _prepare_json(value)
                record = self._parse_record(value)
        except BadRecord:
            raise
        except RecursionError:
            raise BadRecord(TOO_DEEP_MESSAGE) from None
        except ValueError as error:
            if value is None or (type(value) is bytes and value.strip() == b"null"):
                return None
            raise BadRecord(_describe_decode_error(error, value)) from None
        row = self._unwrap_envelope(record) if self._envelopes else record
        return self._parse_envelope_text(row) if type(row) is str else row

    def _parse_record(self, value: bytes) -> Any:
        if self._reads_connect_payload and (record := decode_connect_decimals(value)):
            return msgspec.convert(record, self._record_type)
        return self._decode_record_json(value)

    def _parse_envelope_text(self, text: str) -> Any:
        value = _prepare_json(text.encode())
        try:
            return self._decode_row_json(value)
        except (ValueError, RecursionError) as error:
            raise BadRecord(
                f"the mapping's envelope is text, in which {_describe_decode_error(error, value)}"
            ) from None

    def _unwrap_envelope(self, record: Any) -> Any:
        for attributes in self._envelope_attributes:
            row = record
            for attribute in attributes:
                if (row := getattr(row, attribute)) is None:
                    return None
                if row is UNSET:
                    break
            else:
                return row
        raise BadRecord(f"`{'.'.join(self._envelopes[0])}`, the mapping's envelope, is required")


def _prepare_json(value: bytes) -> bytes:
    """Return the JSON `value` in a form that msgspec accepts. Raises `BadRecord` if it exceeds a limit.

    NaN and Infinity, which Python writes, become null. A lone surrogate, which JavaScript writes for a truncated emoji,
    becomes invalid UTF-8, which msgspec rejects only in a field that it extracts.
    """
    if violation := find_limit_violation(value):
        raise BadRecord(violation)
    value = value.removeprefix(BOM_UTF8)
    if b"NaN" in value or b"Infinity" in value or b"\\ud" in value or b"\\uD" in value:
        with suppress(ValueError):
            text = value.decode(errors="surrogateescape")
            record = json.loads(text, parse_float=_parse_finite_float, parse_constant=_parse_finite_float)
            return json.dumps(record, ensure_ascii=False).encode(errors="surrogatepass")
    return value


def _parse_finite_float(text: str) -> float | None:
    number = float(text)
    return number if isfinite(number) else None


def _assign_attributes(paths: Iterable[FieldPath]) -> dict[str, str]:
    """Return a Struct attribute name for each distinct first step of `paths`."""
    return {key: f"f{index}" for index, key in enumerate(dict.fromkeys(path[0] for path in paths))}


def _get_subpaths(paths: Iterable[FieldPath], key: str) -> list[FieldPath]:
    return [path[1:] for path in paths if path[0] == key]


def _build_envelope_type(envelopes: Sequence[FieldPath], row_type: Any) -> Any:
    """Return nested Structs that have `row_type` at each of the paths `envelopes`."""
    if () in envelopes:
        return row_type
    attributes = _assign_attributes(envelopes)
    fields = [
        (attribute, _build_envelope_type(_get_subpaths(envelopes, key), row_type) | None | UnsetType, UNSET)
        for key, attribute in attributes.items()
    ]
    keys = {attribute: key for key, attribute in attributes.items()}
    return msgspec.defstruct("Envelope", fields, rename=keys, gc=False)


def _get_attribute_path(envelope: FieldPath, envelopes: Sequence[FieldPath]) -> list[str]:
    """Return the attributes that lead to `envelope` in the type that `_build_envelope_type` gives for `envelopes`."""
    attributes = []
    for key in envelope:
        attributes.append(_assign_attributes(envelopes)[key])
        envelopes = _get_subpaths(envelopes, key)
    return attributes


def _describe_decode_error(error: Exception, value: Any) -> str:
    """Return a reason without values or byte positions, so that rejected records can be counted by reason."""
    message = str(error)
    if isinstance(error, msgspec.ValidationError):
        path_match = re.search(r"at `\$\.(.*)`", message)
        type_match = re.match(r"Expected `(object|array)", message)
        subject = f"`{path_match[1]}`" if path_match else "the record"
        return f"{subject} must be an {type_match[1]}" if type_match else f"{subject} is a number out of range"
    if type(value) is not bytes:
        return "the record must be an object"
    if value.startswith(MAGIC_BYTES):
        return "the record is not JSON; for Avro or Protobuf, set `schema_registry`"
    if "surrogate" in message or value.decode(errors="ignore").encode() != value:
        return "the record must be valid UTF-8, without lone surrogates"
    return "the record is not valid JSON"
