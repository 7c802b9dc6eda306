"""Decoding of Kafka records to canonical events."""

from curbcast.schemas.catalog import OD_COUNTS_TABLE, get_topic_name
from curbcast.schemas.decoding.schema_registry import RegistryDeserializer, RegistryUnavailable
from curbcast.schemas.decoding.topic_decoder import DecodeResult, TopicDecoder
from curbcast.schemas.mapping import build_native_mappings, load_table_mappings
from curbcast.schemas.settings import Settings

__all__ = ["DecodeResult", "RegistryUnavailable", "TopicDecoder", "build_topic_decoders"]


def build_topic_decoders(settings: Settings) -> dict[str, TopicDecoder]:
    """Return a decoder for each input under `settings`, by native topic name. Two may read the same topic.

    A mapping section without a `topic` applies only to files, so that the output of `publish` is not mapped twice.
    """
    table_mappings = load_table_mappings(settings)
    native_mappings = build_native_mappings(settings)
    registry = RegistryDeserializer(settings) if settings.schema_registry else None
    decoders = {}
    del table_mappings[OD_COUNTS_TABLE]
    for table, table_mapping in table_mappings.items():
        canonical_topic = get_topic_name(table)
        if table_mapping.topic:
            decoders[canonical_topic] = TopicDecoder(table_mapping, table_mapping.topic, registry)
            continue
        error_hint = f" (the mapping's [{table}] has no `topic`, so it is for files only)"
        decoders[canonical_topic] = TopicDecoder(
            native_mappings[table],
            settings.topic(canonical_topic),
            registry,
            error_hint=error_hint if table_mapping.is_custom else "",
        )
    return decoders
