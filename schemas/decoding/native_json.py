"""The fast path for JSON records whose built-in fields already have their canonical names and values."""

from operator import attrgetter
from typing import Any

import msgspec

from curbcast.schemas.catalog import get_event_factory, get_event_fields, get_event_type
from curbcast.schemas.decoding.field_extractor import Column
from curbcast.schemas.decoding.limits import is_batch_within_limits
from curbcast.schemas.extra_values import build_extras_column
from curbcast.schemas.mapping.rules import TableMapping


class NativeJsonDecoder:
    """Decodes to the table's event type or, with extra fields, to a subclass that also holds their source values."""

    def __init__(self, table_mapping: TableMapping) -> None:
        record_type: Any = get_event_type(table_mapping.table)
        self._create_event = get_event_factory(table_mapping.table)
        self._built_in_field_count = len(get_event_fields(table_mapping.table))
        self._attributes = {rule.field.name: f"x{index}" for index, rule in enumerate(table_mapping.extra_rules)}
        if self._attributes:
            fields = [(attribute, Any, None) for attribute in self._attributes.values()]
            keys = {attribute: name for name, attribute in self._attributes.items()}
            record_type = msgspec.defstruct("Record", fields, bases=(record_type,), rename=keys)
        self._decode_record: Any = msgspec.json.Decoder(record_type).decode

    def decode_records(self, values: list[Any]) -> list[Any] | None:
        """Return a record for each of `values`, or None unless they are all canonical and valid."""
        try:
            # Decoding the first record fails early if the producer does not write the canonical form.
            if values and self._decode_record(values[0]) and is_batch_within_limits(values):
                return list(map(self._decode_record, values))
        except ValueError, TypeError, RecursionError:
            pass
        return None

    def build_events(self, records: list[Any], extra_columns: dict[str, Column]) -> list[Any]:
        """Return the event of each of `records`, with the converted `extra_columns`."""
        create_event = self._create_event
        field_count = self._built_in_field_count
        extras_column = build_extras_column(extra_columns) if extra_columns else [()] * len(records)
        pairs = zip(map(msgspec.structs.astuple, records), extras_column, strict=True)
        return [create_event(*values[:field_count], extras) for values, extras in pairs]

    def read_extra_columns(self, records: list[Any]) -> dict[str, Column]:
        """Return the unconverted values of each extra field of `records`, by name."""
        return {name: list(map(attrgetter(attribute), records)) for name, attribute in self._attributes.items()}
