"""`TrajectoryPageTable`: the pool of the trajectories' older fixes, checkpointed as one row for each page."""

from collections.abc import Iterable
from typing import override

import msgspec
import numpy as np

from curbcast.features.parking.trajectory_kernels import PAGE_DTYPE
from curbcast.features.state.array_table import ArrayTable
from curbcast.features.state.table import CheckpointedTable, EncodedRows, TableChanges

_INITIAL_CAPACITY = 64
# A stored page is its shard and its packed fixes.
_encode_page = msgspec.msgpack.Encoder().encode
_decode_page = msgspec.msgpack.Decoder(tuple[int, bytes]).decode


class TrajectoryPageTable(CheckpointedTable):
    """A page's key is `<page index>:<courier id>`. The rows of `trajectories` own the pages and track their changes."""

    name = "parking-pages"
    keyed = True

    def __init__(self, trajectories: ArrayTable) -> None:
        self._trajectories = trajectories
        self.pages = np.zeros(1, PAGE_DTYPE)
        # By key, until `attach_loaded_pages`.
        self._loaded_pages: dict[str, bytes] = {}
        self._removed_keys: set[tuple[int, str]] = set()

    def __len__(self) -> int:
        rows = self._trajectories.rows
        return int(rows["page_count"][rows["is_used"]].sum())

    def reserve_page(self) -> int:
        """Return the first free slot of `pages`, which is replaced with a larger array if it has none."""
        free_slot: int = self.pages["next_free_slot"].item(0)
        if free_slot:
            return free_slot
        free_slot = len(self.pages)
        self.pages = np.concatenate((self.pages, np.zeros(free_slot // 2 + _INITIAL_CAPACITY, PAGE_DTYPE)))
        next_free_slots = self.pages["next_free_slot"]
        next_free_slots[0] = free_slot
        next_free_slots[free_slot:-1] = np.arange(free_slot + 1, len(self.pages))
        return free_slot

    def delete_stored_pages(self, courier_id: str, shard: int, start: int, end: int) -> None:
        """Have the next checkpoint delete the pages of `courier_id` in `shard` with indexes from `start` to `end`."""
        self._removed_keys.update([(shard, f"{index}:{courier_id}") for index in range(start, end)])

    def attach_loaded_pages(self) -> None:
        """Give each loaded trajectory its pages. A missing page is skipped, and one without a trajectory is deleted."""
        rows = self._trajectories.rows
        for slot in np.flatnonzero(
            rows["is_used"] & (rows["page_count"] > 0) & (rows["page_slots"][:, 0] == 0)
        ).tolist():
            row = rows[slot]
            keys = [f"{index}:{self._trajectories.keys[slot]}" for index in range(row["page_count"])]
            page_slots = [self._add_page(self._loaded_pages.pop(key)) for key in keys if key in self._loaded_pages]
            row["page_slots"][: len(page_slots)] = page_slots
            row["stored_page_count"] = len(keys)
            if len(page_slots) == len(keys):
                row["unchanged_page_count"] = len(keys)
            else:
                row["page_count"] = len(page_slots)
                row["has_page_changes"] = True
                row["is_dirty"] = True
        self._removed_keys.update((_decode_page(page)[0], key) for key, page in self._loaded_pages.items())
        self._loaded_pages = {}

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        self._loaded_pages.update(rows)

    @override
    def encode_rows(self) -> EncodedRows:
        slots = np.flatnonzero(self._trajectories.rows["is_used"]).tolist()
        return self._encode_pages(slots, [0] * len(slots))

    @override
    def take_changes(self) -> TableChanges:
        rows = self._trajectories.rows
        slots = np.flatnonzero(rows["has_page_changes"])
        if not len(slots):
            return self._take_removed_keys(), {}
        rows["has_page_changes"][slots] = False
        slots = slots[rows["is_used"][slots]]
        changes = rows[["shard", "page_count", "stored_page_count", "unchanged_page_count"]][slots]
        for slot, (shard, page_count, stored_page_count, _) in zip(slots.tolist(), changes.tolist(), strict=True):
            if stored_page_count > page_count:
                self.delete_stored_pages(self._trajectories.keys[slot], shard, page_count, stored_page_count)
        rows["stored_page_count"][slots] = changes["page_count"]
        rows["unchanged_page_count"][slots] = changes["page_count"]
        return self._take_removed_keys(), self._encode_pages(slots.tolist(), changes["unchanged_page_count"].tolist())

    @override
    def discard_changes(self) -> None:
        self._removed_keys = set()

    @override
    def expire_rows(self, watermark_ms: int) -> int:
        return 0

    def _take_removed_keys(self) -> set[tuple[int, str]]:
        removed_keys = self._removed_keys
        self._removed_keys = set()
        return removed_keys

    def _add_page(self, encoded_page: bytes) -> int:
        page_slot = self.reserve_page()
        page = self.pages[page_slot]
        self.pages[0]["next_free_slot"] = page["next_free_slot"]
        page["fixes"] = np.frombuffer(_decode_page(encoded_page)[1], np.float32)
        return page_slot

    def _encode_pages(self, slots: list[int], first_indexes: list[int]) -> EncodedRows:
        """Encode the pages of the trajectory in each of `slots`, from its item of `first_indexes` on."""
        rows = self._trajectories.rows
        shards = rows["shard"]
        page_counts = rows["page_count"]
        page_slots = rows["page_slots"]
        fixes = self.pages["fixes"]
        rows_by_scope: EncodedRows = {}
        for slot, first_index in zip(slots, first_indexes, strict=True):
            shard = shards.item(slot)
            for index in range(first_index, page_counts.item(slot)):
                page = _encode_page((shard, fixes[page_slots.item(slot, index)].tobytes()))
                rows_by_scope.setdefault(shard, []).extend((f"{index}:{self._trajectories.keys[slot]}", page))
        return rows_by_scope
