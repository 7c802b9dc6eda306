"""The column encoding is lossless, and packs times and decimals."""

import random
from math import inf, nan

import msgspec
import pytest

from curbcast.features.fleet.rows import OrderHistoryEntry
from curbcast.features.state.column_codec import (
    EncodedColumn,
    decode_column,
    delete_column_values,
    encode_column,
    get_column_values,
)
from curbcast.schemas.state import Eta

START_MS = 1_709_280_000_000
VALUE_FACTORIES = {
    "time": lambda rng: START_MS + rng.randrange(600_000),
    "coordinate": lambda rng: round(-87.75 + rng.random() / 10, 6),
    "eta": lambda rng: Eta(START_MS + rng.randrange(9), rng.randrange(9000) / 10, 1.0, 2.0, "model"),
    "full precision": lambda rng: rng.random(),
    "special float": lambda rng: rng.choice((0.0, 1.5, rng.choice((-0.0, nan, inf, 1e300)))),
    "signed zero": lambda rng: rng.choice((0.0, -0.0, 1.5)),
    "wide integer": lambda rng: rng.choice((1 - 2**61, rng.choice((7, 2**61 - 1)))),
    "extreme integer": lambda rng: rng.choice((-(2**63), 0, 2**64 - 1)),
    "mixed types": lambda rng: rng.choice((1, 1.0, True, 2, "a")),
    "text": lambda rng: rng.choice(("", "a", "é")),
    "tuple": lambda rng: (rng.randrange(5), None, rng.choice((None, "zone"))),
    "history": lambda rng: tuple(OrderHistoryEntry(rng.randrange(9), "arrived") for _ in range(rng.randrange(3))),
    "struct": lambda rng: OrderHistoryEntry(rng.randrange(9), "arrived"),
}


def serialize_column(values):
    return msgspec.msgpack.encode(encode_column(values))


@pytest.mark.parametrize("kind", VALUE_FACTORIES)
def test_values_survive_repeated_encoding_bit_for_bit(kind):
    rng = random.Random(kind)
    for row_count, null_fraction in ((1, 0), (40, 0), (128, 0), (128, 0.2), (128, 0.95)):
        values = [None if rng.random() < null_fraction else VALUE_FACTORIES[kind](rng) for _ in range(row_count)]
        expected = msgspec.msgpack.encode(values)
        for _ in range(2):
            values = decode_column(msgspec.msgpack.decode(serialize_column(values), type=EncodedColumn))
            assert msgspec.msgpack.encode(values) == expected


@pytest.mark.parametrize("kind", VALUE_FACTORIES)
def test_selected_values_are_read_and_deleted_in_the_encoded_column(kind):
    rng = random.Random(kind)
    values = [None if rng.random() < 0.2 else VALUE_FACTORIES[kind](rng) for _ in range(64)]
    column = msgspec.msgpack.decode(serialize_column(values), type=EncodedColumn)
    while values:
        indexes = sorted(set(rng.choices(range(len(values)), k=rng.choice((1, 5)))))
        expected = [values[index] for index in indexes]
        assert msgspec.msgpack.encode(get_column_values(column, indexes)) == msgspec.msgpack.encode(expected)
        values = [value for index, value in enumerate(values) if index not in indexes]
        delete_column_values(column, indexes)
        assert msgspec.msgpack.encode(decode_column(column)) == msgspec.msgpack.encode(values)


@pytest.mark.parametrize("kind", ["time", "coordinate"])
def test_number_takes_under_four_bytes(kind):
    rng = random.Random(0)
    assert len(serialize_column([VALUE_FACTORIES[kind](rng) for _ in range(128)])) < 4 * 128
