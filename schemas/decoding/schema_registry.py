"""Deserializes Avro, Protobuf and JSON records in the wire format of a Confluent-compatible schema registry."""

import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from uuid import UUID

from curbcast.schemas.decoding.limits import TOO_LONG_MESSAGE
from curbcast.schemas.errors import BadRecord, CurbcastError, format_install_hint
from curbcast.schemas.events import MAX_RECORD_BYTES
from curbcast.schemas.settings import Settings

# A record's header is a magic byte, then a 4-byte schema id (magic byte 0) or a 16-byte GUID (magic byte 1).
MAGIC_BYTES = (b"\0", b"\1")
SCHEMA_ID_HEADER_BYTES = 5
_GUID_HEADER_BYTES = 17
_MAX_SCHEMA_ID = 2**31 - 1
# The registry's error codes for a missing subject, version or schema. A plain 404 means that the URL is wrong.
_NOT_FOUND_ERROR_CODES = (40401, 40402, 40403)
_UNKNOWN_SCHEMA_TTL_S = 30
_UNKNOWN_SCHEMA_MESSAGE = "the record's schema id is not in the schema registry"
_MAX_ERROR_LENGTH = 200
_INSTALL_HINT = format_install_hint("avro", "protobuf")
_DEFAULT_CLIENT_OPTIONS = {"timeout": 5, "max.retries": 1, "retries.wait.ms": 200}
_INTEGER_OPTION_SUFFIXES = ("timeout", "ms", "retries", "sec", "capacity")

type PayloadReader = Callable[[bytes], Any]


class RegistryUnavailable(CurbcastError):
    """The schema registry is unreachable or refused the request. The records may be valid, so retry them."""


class RegistryDeserializer:
    """Deserializes records with the schemas of the registry in `settings`, and caches a reader for each schema."""

    def __init__(self, settings: Settings) -> None:
        self._client = _create_client(settings)
        self._readers: dict[bytes, PayloadReader] = {}
        self._unknown_headers: set[bytes] = set()
        self._unknown_headers_reset_at = time.monotonic()

    def deserialize_record(self, record: bytes) -> Any:
        """Return the Python values of `record`, or its payload bytes if its schema is a JSON Schema.

        Raises `BadRecord` or `RegistryUnavailable`.
        """
        if len(record) > MAX_RECORD_BYTES:
            raise BadRecord(TOO_LONG_MESSAGE)
        header = record[: _get_header_length(record)]
        read_payload = self._readers.get(header) or self._load_reader(header)
        try:
            return read_payload(record[len(header) :])
        except Exception as error:
            # The parsers raise many exception types for a payload that is truncated or has another schema.
            raise BadRecord("the record does not fit the schema that it names") from error

    def deserialize_batch(self, records: list[bytes]) -> list[Any] | None:
        """Return the Python values of all `records`, or None unless they are valid Avro records of one schema.

        Raises `BadRecord` if the first record's schema is unknown, or `RegistryUnavailable`.
        """
        if not records[0].startswith(MAGIC_BYTES) or max(map(len, records)) > MAX_RECORD_BYTES:
            return None
        header = records[0][: _get_header_length(records[0])]
        reader = self._readers.get(header) or self._load_reader(header)
        return reader.read_records(records, header) if hasattr(reader, "read_records") else None

    def _load_reader(self, header: bytes) -> PayloadReader:
        from confluent_kafka.schema_registry.error import SchemaRegistryError

        if time.monotonic() - self._unknown_headers_reset_at > _UNKNOWN_SCHEMA_TTL_S:
            self._unknown_headers.clear()
            self._unknown_headers_reset_at = time.monotonic()
        if header in self._unknown_headers or not _is_valid_header(header):
            raise BadRecord(_UNKNOWN_SCHEMA_MESSAGE)
        try:
            self._readers[header] = self._build_reader(header)
        except SchemaRegistryError as error:
            # Older registries have no endpoint for GUIDs.
            is_unknown_guid = _has_guid(header) and error.http_status_code == HTTPStatus.NOT_FOUND
            if error.error_code in _NOT_FOUND_ERROR_CODES or is_unknown_guid:
                self._unknown_headers.add(header)
                raise BadRecord(_UNKNOWN_SCHEMA_MESSAGE) from None
            raise RegistryUnavailable(
                f"the schema registry answered {error.http_status_code}: {error.error_message[:_MAX_ERROR_LENGTH]}"
            ) from None
        except ImportError as error:
            raise RegistryUnavailable(f"{error.name} is missing: {_INSTALL_HINT}") from None
        except BadRecord:
            raise
        except Exception as error:
            # The client does not wrap its HTTP library's exceptions.
            raise RegistryUnavailable(
                f"cannot read from the schema registry: {type(error).__name__}: {error}"
            ) from None
        return self._readers[header]

    def _build_reader(self, header: bytes) -> PayloadReader:
        schema = self._fetch_schema(header)
        if schema.schema_type == "JSON":
            return bytes
        if schema.schema_type != "PROTOBUF":
            from curbcast.schemas.decoding.avro import AvroReader

            return AvroReader(schema, self._client)
        from curbcast.schemas.decoding.protobuf import build_protobuf_reader

        # The client caches a schema by id alone, in the format of the first request.
        self._client.clear_caches()
        return build_protobuf_reader(self._fetch_schema(header, fmt="serialized"), self._client)

    def _fetch_schema(self, header: bytes, **options: str) -> Any:
        if _has_guid(header):
            return self._client.get_schema_by_guid(str(UUID(bytes=header[1:])), **options)
        return self._client.get_schema(int.from_bytes(header[1:]), **options)


def has_schema_header(data: bytes) -> bool:
    """Return whether `data` starts with a magic byte, and is longer than the header that this byte starts."""
    return data.startswith(MAGIC_BYTES) and len(data) > _get_header_length(data)


def _get_header_length(record: bytes) -> int:
    return _GUID_HEADER_BYTES if _has_guid(record) else SCHEMA_ID_HEADER_BYTES


def _has_guid(header: bytes) -> bool:
    return header[0] == 1


def _is_valid_header(header: bytes) -> bool:
    if _has_guid(header):
        return len(header) == _GUID_HEADER_BYTES
    # For an id above Java's int range the registry returns a plain 404, which would block the partition as an outage.
    return len(header) == SCHEMA_ID_HEADER_BYTES and int.from_bytes(header[1:]) <= _MAX_SCHEMA_ID


def _create_client(settings: Settings) -> Any:
    try:
        from confluent_kafka.schema_registry import SchemaRegistryClient
    except ImportError:
        raise CurbcastError(f"`schema_registry` needs an extra: {_INSTALL_HINT}") from None
    # These libraries log each request's URL, including any password in it.
    for library in ("httpx", "httpx2"):
        logging.getLogger(library).setLevel(logging.WARNING)
    # Options from the command line or the environment are strings.
    options = {
        name: int(value) if str(value).isdecimal() and name.endswith(_INTEGER_OPTION_SUFFIXES) else value
        for name, value in settings.registry_options.items()
    }
    try:
        return SchemaRegistryClient({"url": settings.schema_registry} | _DEFAULT_CLIENT_OPTIONS | options)
    except (ValueError, TypeError, OSError) as error:
        reason = str(error).replace(settings.schema_registry or "", "(the URL)")
        raise CurbcastError(f"bad `schema_registry` or `registry_options`: {reason}") from None
