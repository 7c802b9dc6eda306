"""The stored form of archived rows: a page holds them column by column, compressed, with the hashes that index them."""

import struct
from collections.abc import Iterable, Sequence
from compression import zstd
from itertools import repeat

import msgspec
from mmh3 import mmh3_32_uintdigest
from msgspec import Struct
from msgspec.structs import astuple

from curbcast.features.state.column_codec import (
    EncodedColumn,
    PlainColumn,
    decode_column,
    delete_column_values,
    encode_column,
    get_column_values,
)

# Reading one row decompresses its whole page. Larger pages compress no better.
MAX_PAGE_ROWS = 128
_COMPRESSION_LEVEL = 1
_HASH_BYTES = 4


class PageColumns(Struct, array_like=True):
    """A page's rows. Fields that their type gained since they were stored are read with their defaults."""

    keys: list[str]
    # For each row, the number of its hashes in `ArchivePage.value_hashes`.
    value_counts: list[int]
    field_columns: list[EncodedColumn]

    def build_rows[V](self, row_type: type[V], indexes: Sequence[int] | None = None) -> list[tuple[str, V]]:
        """Return the key and the row, as a `row_type`, of each row at `indexes`, or by default of all rows."""
        columns = [PlainColumn(self.keys), *self.field_columns]
        values = map(decode_column, columns) if indexes is None else map(get_column_values, columns, repeat(indexes))
        return [(row[0], msgspec.convert(row[1:], row_type)) for row in zip(*values, strict=True)]

    def delete_rows(self, indexes: Sequence[int]) -> None:
        """Remove the rows at the ascending `indexes`."""
        for column in (PlainColumn(self.keys), PlainColumn(self.value_counts), *self.field_columns):
            delete_column_values(column, indexes)


_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_msgpack = msgspec.msgpack.Decoder(PageColumns).decode


class ArchivePage(Struct, array_like=True, frozen=True, gc=False):
    """Rows of one scope that expire together. Loading a page reads only its hashes."""

    # `BROADCAST_SCOPE` for broadcast state.
    shard: int
    updated_at_ms: int
    # Packed: the hash of each row's key, and that of each distinct index value of each row.
    key_hashes: bytes
    value_hashes: bytes
    # `PageColumns` as MessagePack, in a Zstandard frame.
    compressed_columns: bytes

    @property
    def row_count(self) -> int:
        return len(self.key_hashes) // _HASH_BYTES


def compute_hash(text: str) -> int:
    """Return the unsigned 32-bit hash of a key or an index value `text`."""
    return mmh3_32_uintdigest(text.encode())


def pack_hashes(hashes: Sequence[int]) -> bytes:
    """Return `hashes` as little-endian integers."""
    return struct.pack(f"<{len(hashes)}I", *hashes)


def unpack_hashes(packed_hashes: bytes) -> list[int]:
    """Return the hashes in `packed_hashes`, a result of `pack_hashes`."""
    return list(struct.unpack(f"<{len(packed_hashes) // _HASH_BYTES}I", packed_hashes))


def encode_page_rows(keys: Sequence[str], value_counts: Sequence[int], rows: Iterable[Struct]) -> PageColumns:
    """Return the columns of `rows`, which have `keys`, and `value_counts` distinct index values."""
    field_columns = zip(*map(astuple, rows), strict=True)
    return PageColumns(list(keys), list(value_counts), list(map(encode_column, field_columns)))


def compress_columns(columns: PageColumns) -> bytes:
    """Return `columns` as a page's `compressed_columns`."""
    # The compressor shrinks its large output buffer in place. A copy keeps the rest of it from fragmenting the heap.
    return bytes(memoryview(zstd.compress(_encode_msgpack(columns), _COMPRESSION_LEVEL)))


def decompress_columns(page: ArchivePage) -> PageColumns:
    """Return the columns of `page`."""
    return _decode_msgpack(zstd.decompress(page.compressed_columns))
