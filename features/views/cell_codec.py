"""Encodes cells for checkpoints, seeds and relay records.

A row is the key's text, the text of a last category, and the cell's record without its trailing zeros.
"""

from collections.abc import Iterable
from itertools import repeat

import numpy as np

from curbcast.features.views.cell_layout import LAST_CATEGORY, RECORD_DTYPE, Records
from curbcast.features.views.cell_store import CellStore, Slots

# No UTF-8 text has this byte.
_SEPARATOR = b"\xff"
_RECORD_BYTES_DTYPE = np.dtype((np.bytes_, RECORD_DTYPE.itemsize))
_MAX_CHUNK_BYTES = 200_000


def encode_cells(store: CellStore, slots: Slots) -> list[bytes]:
    """Return a row for each of the cells of `store` in `slots`."""
    records = store.build_records(slots)
    texts = store.codes.texts
    categories = [b""] * len(slots)
    has_category = (store.get_accumulator_field("kind", slots) == LAST_CATEGORY) & (records["count"] > 0)
    for index, code in zip(np.flatnonzero(has_category).tolist(), records["last"][has_category].tolist(), strict=True):
        categories[index] = texts[code]
    keys = map(texts.__getitem__, records["key"].tolist())
    return list(map(_SEPARATOR.join, zip(keys, categories, records.view(_RECORD_BYTES_DTYPE).tolist(), strict=True)))


def decode_cells(store: CellStore, rows: Iterable[bytes]) -> Records:
    """Return the records of `rows`, and add their texts to the codes of `store`."""
    parts = list(map(bytes.split, rows, repeat(_SEPARATOR), repeat(2)))
    records = np.array([part[2] for part in parts], _RECORD_BYTES_DTYPE).view(RECORD_DTYPE)
    texts = store.codes.texts
    texts.update(zip(records["key"].tolist(), [part[0] for part in parts], strict=True))
    texts.update((code, part[1]) for code, part in zip(records["last"].tolist(), parts, strict=True) if part[1])
    return records


def split_rows(rows: Iterable[bytes]) -> list[list[bytes]]:
    """Return `rows` in chunks that each fit one Kafka record."""
    chunks: list[list[bytes]] = []
    chunk_size = _MAX_CHUNK_BYTES
    for row in rows:
        if chunk_size >= _MAX_CHUNK_BYTES:
            chunks.append([])
            chunk_size = 0
        chunks[-1].append(row)
        chunk_size += len(row)
    return chunks
