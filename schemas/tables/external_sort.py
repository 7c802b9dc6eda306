"""An external merge sort of rows by timestamp, in bounded memory."""

import os
import tempfile
from collections.abc import Iterator
from io import BytesIO
from typing import IO, NamedTuple

import polars as pl

from curbcast.schemas.batch import END_OF_TIME_MS

# A run is sorted in memory, and is spilled to disk in blocks. Blocks are merged into windows.
RUN_ROWS = 1_000_000
BLOCK_ROWS = 16_384
WINDOW_ROWS = 200_000


class _SpilledBlock(NamedTuple):
    first_timestamp_ms: int
    file_offset: int
    byte_count: int


class ExternalSorter:
    """Sorts rows by their column `ts`. The added frames may have different columns."""

    def __init__(self) -> None:
        self._buffered_frames: list[pl.DataFrame] = []
        self._spilled_blocks: list[_SpilledBlock] = []
        self._spill_file: IO[bytes] | None = None

    def add_rows(self, rows: pl.DataFrame) -> None:
        """Add `rows`, omitting the columns that are entirely null."""
        if len(rows):
            self._buffered_frames.append(rows.select(column.name for column in rows if column.null_count() < len(rows)))
        if sum(map(len, self._buffered_frames)) > RUN_ROWS:
            self._spill_run()

    def iter_windows(self) -> Iterator[tuple[pl.DataFrame, int]]:
        """Yield the rows of consecutive time ranges, each non-empty and unsorted, with the range's exclusive end."""
        if self._spill_file and self._buffered_frames:
            self._spill_run()
        if self._buffered_frames:
            run = self._sort_buffered_frames()
            self._buffered_frames = [run]
            yield from self._merge_blocks([(block["ts"][0], block) for block in run.iter_slices(BLOCK_ROWS)])
        else:
            yield from self._merge_blocks([(block.first_timestamp_ms, block) for block in sorted(self._spilled_blocks)])

    def close(self) -> None:
        if self._spill_file:
            self._spill_file.close()

    def _sort_buffered_frames(self) -> pl.DataFrame:
        rows = pl.concat(self._buffered_frames, how="diagonal", rechunk=False)
        return rows if rows["ts"].is_sorted() else rows.sort("ts", maintain_order=True)

    def _spill_run(self) -> None:
        if self._spill_file is None:
            # The file is unlinked, so it disappears however the process ends.
            self._spill_file = tempfile.TemporaryFile()  # noqa: SIM115
        run = self._sort_buffered_frames()
        self._buffered_frames = []
        for block in run.iter_slices(BLOCK_ROWS):
            buffer = BytesIO()
            # LZ4 would halve the file, but nearly triples the time to write and read it.
            block.write_ipc_stream(buffer)
            file_offset = self._spill_file.seek(0, os.SEEK_END)
            byte_count = self._spill_file.write(buffer.getbuffer())
            self._spilled_blocks.append(_SpilledBlock(block["ts"][0], file_offset, byte_count))

    def _merge_blocks(
        self, blocks: list[tuple[int, pl.DataFrame | _SpilledBlock]]
    ) -> Iterator[tuple[pl.DataFrame, int]]:
        """`blocks` are sorted by their first timestamps, so at most one block of each run is carried over."""
        loaded_frames: list[pl.DataFrame] = []
        carried_row_count = 0
        new_row_count = 0
        for index, (_, block) in enumerate(blocks):
            loaded_frames.append(self._load_block(block))
            new_row_count += len(loaded_frames[-1])
            is_last = index + 1 == len(blocks)
            if not is_last and new_row_count < max(WINDOW_ROWS, carried_row_count):
                continue
            # No block that is still unloaded has a row before this time.
            end_ms = END_OF_TIME_MS if is_last else blocks[index + 1][0]
            rows = pl.concat(loaded_frames, how="diagonal", rechunk=False)
            is_in_window = rows["ts"] < end_ms
            carried_rows = rows.filter(~is_in_window)
            loaded_frames = [carried_rows]
            carried_row_count = len(carried_rows)
            new_row_count = 0
            if carried_row_count < len(rows):
                yield rows.filter(is_in_window), end_ms

    def _load_block(self, block: pl.DataFrame | _SpilledBlock) -> pl.DataFrame:
        if isinstance(block, pl.DataFrame):
            return block
        assert self._spill_file is not None
        self._spill_file.seek(block.file_offset)
        return pl.read_ipc_stream(BytesIO(self._spill_file.read(block.byte_count)))
