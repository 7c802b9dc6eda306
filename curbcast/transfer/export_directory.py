"""The export directory: numbered Parquet files for each table, and a manifest with each topic's offsets."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from hashlib import sha256
from io import BytesIO
from pathlib import Path

import msgspec
import polars as pl

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.storage import DirectoryLocked, open_directory
from curbcast.schemas.tables.parquet_file import EXPORT_METADATA_KEY
from curbcast.streams.kafka.control_topic import RecordedErasure
from curbcast.transfer.event_rows import convert_events_to_rows, get_erasure_times_ms, remove_erased_couriers

EXPORT_FORMAT_VERSION = 1
_MANIFEST_NAME = "export.json"
_EMPTY_FILE_NAME = "empty.parquet"
_DATA_FILE_PATTERN = re.compile(r"\d[^/]*\.parquet")
_MAX_TIMESTAMP_MS = 2**63 - 1


class ExportCheckpoint(msgspec.Struct):
    """One table's source topic, the next offset of each partition, and the number of committed files."""

    topic: str
    topic_id: str
    offsets: dict[int, int] = {}
    files: int = 0


class _Manifest(msgspec.Struct):
    format: int
    tables: dict[str, ExportCheckpoint] = {}
    # A digest of the erasures applied to the files. The erased ids themselves must not be stored.
    erasures: str = ""
    # For each partition of the control topic, the offset after the last erasure that was applied.
    control_offsets: dict[int, int] = {}


class ExportDirectory:
    """An export directory, locked exclusively until `close`.

    A file is committed once `export.json` counts it. An uncommitted file from an interrupted run is written again.
    """

    def __init__(self, location: str | Path) -> None:
        """Open the directory at `location`, a path or a URL. Raises `CurbcastError` if another export has it open."""
        self._directory = open_directory(location)
        with ExitStack() as resources:
            try:
                resources.enter_context(self._directory.hold_write_lock(wait=False))
            except DirectoryLocked:
                raise CurbcastError(f"another export is writing to {self._directory.get_location()}") from None
            self._manifest = self._load_manifest()
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def find_table_location(self, table: str) -> str | None:
        """Return the path or URL of the files of `table`, or None if it has no rows."""
        checkpoint = self._manifest.tables.get(table)
        return self._directory.get_location(table) if checkpoint and checkpoint.files else None

    def ensure_table(self, table: str) -> None:
        """Give `table` a file without rows until it has any, so that a scheduled command can always name it."""
        if self.find_table_location(table):
            self._directory.delete_file(f"{table}/{_EMPTY_FILE_NAME}")
        else:
            self._write_parquet(f"{table}/{_EMPTY_FILE_NAME}", convert_events_to_rows(table, []))

    def get_checkpoint(self, table: str, topic: str, topic_id: str) -> ExportCheckpoint:
        """Return the checkpoint of `table`, created if necessary, and delete its uncommitted file.

        Raises `CurbcastError` if the table was exported from a topic with another name or `topic_id`.
        """
        if table not in self._manifest.tables:
            if self._directory.get_subdirectory(table).list_files().keys() - {_EMPTY_FILE_NAME}:
                raise CurbcastError(
                    f"{self._directory.get_location(table)} has files that {_MANIFEST_NAME} does not list: "
                    "use a new directory"
                )
            self._manifest.tables[table] = ExportCheckpoint(topic, topic_id)
            self._save_manifest()
        checkpoint = self._manifest.tables[table]
        if (checkpoint.topic, checkpoint.topic_id) != (topic, topic_id):
            source = f"an earlier topic named {topic}" if checkpoint.topic == topic else checkpoint.topic
            raise CurbcastError(
                f"{self._directory.get_location()} holds {table} from {source}: "
                "export to a new directory, and train on both"
            )
        self._directory.delete_file(_format_file_name(table, checkpoint.files + 1))
        return checkpoint

    def append_rows(self, table: str, rows: pl.DataFrame, offsets: Mapping[int, int]) -> None:
        """Write `rows`, if any, as the next file of `table`, then commit that file together with `offsets`."""
        checkpoint = self._manifest.tables[table]
        if len(rows):
            self._write_parquet(_format_file_name(table, checkpoint.files + 1), rows)
            checkpoint.files += 1
        checkpoint.offsets = dict(offsets)
        self._save_manifest()

    def apply_erasures(self, erasures: Sequence[RecordedErasure]) -> int:
        """Remove the couriers in `erasures` from the existing files, and return how many files changed."""
        erasure_times_ms = get_erasure_times_ms(erasure.request for erasure in erasures)
        digest = sha256(msgspec.json.encode(sorted(erasure_times_ms.items()))).hexdigest() if erasure_times_ms else ""
        if digest == self._manifest.erasures:
            return 0
        for request, partition, offset in erasures:
            # The files precede an erasure that no export has seen, so it covers their rows whatever their times are.
            if request.end_offsets and offset >= self._manifest.control_offsets.get(partition, 0):
                erasure_times_ms[request.courier_id] = _MAX_TIMESTAMP_MS
        changed_count = 0
        for table in self._manifest.tables:
            names = filter(_DATA_FILE_PATTERN.fullmatch, self._directory.get_subdirectory(table).list_files())
            for file_name in [f"{table}/{name}" for name in sorted(names)]:
                rows = pl.read_parquet(self._directory.read_file(file_name) or b"")
                remaining_rows = remove_erased_couriers(table, rows, erasure_times_ms)
                if not remaining_rows.equals(rows):
                    self._write_parquet(file_name, remaining_rows)
                    changed_count += 1
        self._manifest.erasures = digest
        self._manifest.control_offsets = {erasure.partition: erasure.offset + 1 for erasure in erasures}
        self._save_manifest()
        return changed_count

    def _load_manifest(self) -> _Manifest:
        content = self._directory.read_file(_MANIFEST_NAME)
        if content is None:
            return _Manifest(EXPORT_FORMAT_VERSION)
        location = self._directory.get_location(_MANIFEST_NAME)
        try:
            manifest = msgspec.json.decode(content, type=_Manifest)
        except ValueError as error:
            raise CurbcastError(f"{location} is corrupt: {error}") from None
        if manifest.format != EXPORT_FORMAT_VERSION:
            raise CurbcastError(
                f"{location} has format {manifest.format}, and this curbcast reads {EXPORT_FORMAT_VERSION}"
            )
        return manifest

    def _save_manifest(self) -> None:
        self._directory.write_file(_MANIFEST_NAME, msgspec.json.format(msgspec.json.encode(self._manifest)))

    def _write_parquet(self, file_name: str, rows: pl.DataFrame) -> None:
        content = BytesIO()
        rows.write_parquet(content, metadata={EXPORT_METADATA_KEY: str(EXPORT_FORMAT_VERSION)})
        self._directory.write_file(file_name, content.getvalue())


def _format_file_name(table: str, file_number: int) -> str:
    return f"{table}/{file_number:06}.parquet"
