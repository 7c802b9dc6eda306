"""Avro and Protobuf records with unusual types and values, and with the schema id in a header."""

import json
import random
from base64 import b64encode
from decimal import Decimal
from io import BytesIO
from uuid import UUID

import fastavro
import pytest
from confluent_kafka import Producer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from google.protobuf import (
    any_pb2,
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    message_factory,
    text_format,
    timestamp_pb2,
)

from curbcast.schemas.decoding import TopicDecoder
from curbcast.schemas.decoding.schema_registry import SCHEMA_ID_HEADER_BYTES, RegistryDeserializer
from curbcast.schemas.events import OrderEvent, Ping
from curbcast.schemas.mapping import parse_table_mappings
from curbcast.schemas.settings import Settings
from curbcast.streams.source.fetcher import PartitionFetcher
from curbcast.transfer.samples import decode_sample_messages, fetch_latest_messages
from tests.harness.deployment import wait_until
from tests.schemas.helpers import decode_records, parse_iso_ms, write_features_file
from tests.schemas.registry_mock import MockRegistry

TS = parse_iso_ms("2026-03-02T07:00:00Z")
ORDER = {"type": "assigned", "order_id": "o1", "courier_id": "7", "ts": TS, "lat": 52.5, "lng": 13.4}
ORDER_TYPES = {
    "type": "string",
    "order_id": "string",
    "courier_id": "string",
    "ts": "long",
    "lat": "double",
    "lng": "double",
}
EXPECTED_ORDER = OrderEvent(**ORDER)
TIMESTAMP = {"type": "long", "logicalType": "timestamp-millis"}
CHANGE_PROTO = """name: "change.proto" syntax: "proto3"
    dependency: ["google/protobuf/any.proto", "google/protobuf/duration.proto", "google/protobuf/timestamp.proto",
        "confluent/type/decimal.proto"]
    message_type { name: "Envelope"
        field { name: "before" number: 1 type_name: ".Row" } field { name: "after" number: 2 type_name: ".Row" } }
    enum_type { name: "Type" value { name: "ASSIGNED" number: 0 } }
    message_type { name: "Row"
        field { name: "type" number: 1 type_name: ".Type" }
        field { name: "order_id" number: 2 type: TYPE_STRING }
        field { name: "courier_id" number: 3 type_name: ".confluent.type.Decimal" }
        field { name: "ts" number: 4 type_name: ".google.protobuf.Timestamp" }
        field { name: "lat" number: 5 type: TYPE_DOUBLE } field { name: "lng" number: 6 type: TYPE_FLOAT }
        field { name: "pickup_by" number: 7 type_name: ".google.protobuf.Timestamp" }
        field { name: "route_eta_s" number: 8 type_name: ".google.protobuf.Duration" }
        field { name: "details" number: 9 type_name: ".google.protobuf.Any" label: LABEL_REPEATED }
        field { name: "expires_at" number: 10 type_name: ".google.protobuf.Timestamp" } }"""
ROW = {"order_id": "o1", "courier_id": {"value": b"\7"}, "ts": {"seconds": TS // 1000}, "lat": 52.5, "lng": 13.4}


@pytest.fixture(scope="module")
def registry():
    with MockRegistry() as registry:
        yield registry


def build_registry_decoder(registry, mapping="[orders]", table="orders", **setting_values):
    settings = Settings(schema_registry=registry.url, **setting_values)
    return TopicDecoder(parse_table_mappings(mapping, settings, "test")[table], "topic", RegistryDeserializer(settings))


def build_record_schema(name, field_types):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": key, "type": type_} for key, type_ in field_types.items()],
    }


def serialize_avro(schema, value):
    payload = BytesIO()
    fastavro.schemaless_writer(payload, schema, value)
    return payload.getvalue()


@pytest.fixture(scope="module")
def serialize_change(registry):
    """A function from the fields of a Debezium envelope to a Protobuf record."""
    pool = descriptor_pool.DescriptorPool()
    for module in (any_pb2, duration_pb2, timestamp_pb2, decimal_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    file = text_format.Parse(CHANGE_PROTO, descriptor_pb2.FileDescriptorProto()).SerializeToString()
    pool.AddSerializedFile(file)
    prefix = registry.register_schema(b64encode(file).decode(), "PROTOBUF") + b"\0"
    envelope_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("Envelope"))
    return lambda **fields: prefix + envelope_class(**fields).SerializeToString()


@pytest.mark.parametrize(
    ("field_type", "base_type", "value"),
    [
        (TIMESTAMP, "long", 2**63 - 1),
        ({"type": "long", "logicalType": "local-timestamp-micros"}, "long", -(2**63)),
        ({"type": "int", "logicalType": "date"}, "int", 2**31 - 1),
        ({"type": "int", "logicalType": "time-millis"}, "int", 86_400_000),
        ({"type": "string", "logicalType": "uuid"}, "string", "none"),
        ("string", "bytes", b"\xff"),
    ],
    ids=range(6),
)
def test_invalid_avro_value_rejects_its_record_only_if_mapped(registry, field_type, base_type, value):
    header = registry.register_schema(json.dumps(build_record_schema("Order", ORDER_TYPES | {"extra": field_type})))
    record = header + serialize_avro(
        build_record_schema("Order", ORDER_TYPES | {"extra": base_type}), ORDER | {"extra": value}
    )
    assert decode_records(build_registry_decoder(registry), [record]).events == [EXPECTED_ORDER]
    [(_, reason)] = decode_records(build_registry_decoder(registry, '[orders.fields]\nts = "extra"'), [record]).errors
    assert reason.startswith("`ts` (from `extra`)")


def test_avro_extra_fields_are_converted_and_an_invalid_one_is_missing(registry, tmp_path):
    decimal_type = {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 1}
    schema = build_record_schema("Order", ORDER_TYPES | {"item_count": decimal_type, "vehicle_type": "string"})
    serialize_record = registry.build_avro_writer(schema)
    order = ORDER | {"item_count": Decimal("2.5")}
    records = [serialize_record(order | {"vehicle_type": vehicle_type}) for vehicle_type in ("van", "x" * 257)]
    decoded = decode_records(build_registry_decoder(registry, features=write_features_file(tmp_path)), records)
    extras = (("item_count", 2.5), ("vehicle_type", "van"))
    assert [event.extras for event in decoded.events] == [extras, extras[:1]]
    assert decoded.invalid_value_counts == {"orders.vehicle_type": 1}


def test_avro_decimal_id_and_zero_timestamp_are_read(registry):
    decimal_type = {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 0}
    schema = build_record_schema("Order", ORDER_TYPES | {"courier_id": decimal_type, "pickup_by": TIMESTAMP})
    record = registry.build_avro_writer(schema)(ORDER | {"courier_id": Decimal(10**37 + 1), "pickup_by": 0})
    expected_order = OrderEvent(**ORDER | {"courier_id": str(10**37 + 1)})
    assert decode_records(build_registry_decoder(registry), [record]).events == [expected_order]


def test_avro_union_of_references_gives_each_record_its_name(registry):
    schemas = [
        build_record_schema("fleet.Assigned", ORDER_TYPES),
        build_record_schema("fleet.Delivered", {"order_id": "string", "ts": TIMESTAMP}),
    ]
    names = [schema["name"] for schema in schemas]
    for schema in schemas:
        registry.register_schema(json.dumps(schema), subject=schema["name"])
    header = registry.register_schema(json.dumps(names), references=names)
    records = [header + serialize_avro(schemas, (name, ORDER)) for name in names]
    negative_branch = header + b"\1" + records[1][SCHEMA_ID_HEADER_BYTES + 1 :]
    decoder = build_registry_decoder(registry, '[orders.fields]\ntype = "$record"')
    decoded = decode_records(decoder, [*records, negative_branch])
    assert decoded.events == [EXPECTED_ORDER, OrderEvent("delivered", "o1", TS)]
    assert decoded.errors == [(2, "the record does not fit the schema that it names")]


def test_protobuf_well_known_types_and_deletions_are_read(registry, serialize_change):
    unused_fields = {
        "details": [{"type_url": "type.googleapis.com/fleet.Unknown", "value": b"\xff"}],
        "expires_at": {"seconds": 2**63 - 1},
    }
    records = [
        serialize_change(after=ROW | unused_fields),
        serialize_change(before=ROW),
        serialize_change(after=ROW | {"pickup_by": {"seconds": 0}, "route_eta_s": {"seconds": 90, "nanos": 5 * 10**8}}),
        serialize_change(after=ROW | {"pickup_by": {"seconds": 2**63 - 1}}),
    ]
    decoded = decode_records(build_registry_decoder(registry, '[orders]\nenvelope = "debezium"'), records)
    assert decoded.events == [EXPECTED_ORDER, OrderEvent(**ORDER, route_eta_s=90.5)]
    assert [(index, reason.split()[0]) for index, reason in decoded.errors] == [(3, "`pickup_by`")]


def test_schema_guid_is_read_from_kafka_headers(registry, serialize_change, kafka, prefix):
    def move_id_to_header(record, header_name, prefix_length=SCHEMA_ID_HEADER_BYTES):
        guid = UUID(int=int.from_bytes(record[:SCHEMA_ID_HEADER_BYTES]))
        return record[prefix_length:], (header_name, b"\1" + guid.bytes + record[SCHEMA_ID_HEADER_BYTES:prefix_length])

    key_record = registry.build_avro_writer(build_record_schema("Key", {"id": "long"}))({"id": 7})
    key, key_header = move_id_to_header(key_record, "__key_schema_id")
    avro_record = registry.build_avro_writer(build_record_schema("Order", ORDER_TYPES))(ORDER)
    avro_value, avro_header = move_id_to_header(avro_record, "__value_schema_id")
    # The header also has Protobuf's message index.
    protobuf_value, protobuf_header = move_id_to_header(serialize_change(after=ROW), "__value_schema_id", 6)
    topic = f"{prefix}.gps"
    producer = Producer({"bootstrap.servers": kafka})
    for value, headers in [
        (avro_value, [("traceparent", b"x"), avro_header]),
        (protobuf_value, [protobuf_header]),
        (None, [avro_header]),
        (avro_record, []),
        (json.dumps(ORDER).encode(), [("traceparent", None)]),
    ]:
        producer.produce(topic, value, key, partition=0, headers=[key_header, *headers])
    assert producer.flush(10) == 0
    settings = Settings(kafka=kafka, schema_registry=registry.url)
    fields = "\n".join(f'{name} = ["{name}", "after.{name}"]' for name in ("ts", "lat", "lng"))
    decoder = build_registry_decoder(registry, f'[pings.fields]\ncourier_id = "$key.id"\n{fields}', "pings")
    expected_pings = [Ping("7", TS, 52.5, 13.4)] * 4

    messages = fetch_latest_messages(settings, topic)
    assert decoder.decode_messages(messages).events == expected_pings
    assert len(decode_sample_messages(messages, settings)) == 4

    fetcher = PartitionFetcher(settings, [topic])
    fetcher.assign_partitions([(topic, 0, 0, None)])
    pings = []

    def fetch_pings():
        for batch in fetcher.fetch_batches(0.1):
            pings.extend(decode_records(decoder, batch.values, batch.keys).events)
        return pings

    wait_until(fetch_pings, expected_pings)


@pytest.mark.parametrize("seed", range(20))
def test_avro_record_decodes_alike_alone_and_in_batch(registry, seed):
    rng = random.Random(seed)
    field_types = {"courier_id": "string", "ts": "long", "lat": "double", "lng": "double", "previous": ["null", "Fix"]}
    fields = [{"name": name, "type": field_type} for name, field_type in field_types.items()]
    schema = {"type": "record", "name": "Fix", "namespace": "fleet", "fields": fields}
    write_record = registry.build_avro_writer(schema)
    write_reordered_record = registry.build_avro_writer(
        schema | {"fields": [*fields[:2], fields[3], fields[2], fields[4]]}
    )
    pings = [{"courier_id": f"c{index}", "ts": TS + index, "lat": 52.5, "lng": 13.4} for index in range(6)]
    records = [write_record(ping | {"previous": rng.choice((None, ping))}) for ping in pings]
    settings = Settings(schema_registry=registry.url)
    deserializer = RegistryDeserializer(settings)
    assert deserializer.deserialize_batch(records) == list(map(deserializer.deserialize_record, records))

    index = rng.randrange(5)
    cut = rng.randint(1, 20)
    # In the first case the two errors cancel out, so the concatenated records are as long as valid ones.
    records[index : index + 2] = [
        (records[index][:-cut], records[index + 1] + bytes(cut)),
        (records[index] + rng.randbytes(cut), records[index + 1]),
        (write_reordered_record(pings[index]), records[index + 1]),
        (json.dumps(pings[index]).encode(), None),
    ][seed % 4]
    decoder = TopicDecoder(parse_table_mappings("[pings]", settings, "test")["pings"], "topic", deserializer)
    results = [decode_records(decoder, [record]) for record in records]
    decoded = decode_records(decoder, records)
    assert len(decoded.events) >= 5
    assert decoded.events == [event for result in results for event in result.events]
    assert decoded.errors == [(index, reason) for index, result in enumerate(results) for _, reason in result.errors]


def test_protobuf_extra_fields_are_converted_and_unset_ones_are_missing(registry, tmp_path):
    proto = """name: "ping.proto" syntax: "proto3"
        enum_type { name: "Vehicle" value { name: "BIKE" number: 0 } value { name: "VAN" number: 1 } }
        message_type { name: "Ping"
            field { name: "courier_id" number: 1 type: TYPE_STRING } field { name: "ts" number: 2 type: TYPE_INT64 }
            field { name: "lat" number: 3 type: TYPE_DOUBLE } field { name: "lng" number: 4 type: TYPE_DOUBLE }
            field { name: "vehicle_type" number: 5 type_name: ".Vehicle" }
            field { name: "item_count" number: 6 type: TYPE_INT64 oneof_index: 0 proto3_optional: true }
            oneof_decl { name: "_item_count" } }"""
    file = text_format.Parse(proto, descriptor_pb2.FileDescriptorProto()).SerializeToString()
    descriptor = descriptor_pool.DescriptorPool().AddSerializedFile(file).message_types_by_name["Ping"]
    prefix = registry.register_schema(b64encode(file).decode(), "PROTOBUF") + b"\0"
    ping_class = message_factory.GetMessageClass(descriptor)
    records = [
        prefix + ping_class(courier_id="7", ts=TS, lat=52.5, lng=13.4, **fields).SerializeToString()
        for fields in ({"vehicle_type": "VAN", "item_count": 3}, {"item_count": 0}, {}, {"item_count": 2**62})
    ]
    decoder = build_registry_decoder(registry, "[pings]", "pings", features=write_features_file(tmp_path))
    decoded = decode_records(decoder, records)
    assert [dict(event.extras) for event in decoded.events] == [
        {"vehicle_type": "VAN", "item_count": 3},
        {"vehicle_type": "BIKE", "item_count": 0},
        {"vehicle_type": "BIKE"},
        {"vehicle_type": "BIKE"},
    ]
    assert decoded.invalid_value_counts == {"pings.item_count": 1}
