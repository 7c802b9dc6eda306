"""Compares stored offsets with Kafka's logs, and rewinds those that a log truncation has invalidated.

A broker that loses its unsynced tail, or an unclean leader election, gives offsets that were already read to new
records. So each offset is stored with the fingerprint of a record: while the log still has that record, it has all
that precedes it. Reading too much again is harmless, since duplicates are dropped, so any doubt rewinds further.
"""

from bisect import bisect_left
from collections.abc import Collection, Mapping
from contextlib import closing
from typing import NamedTuple

from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.schemas.internal import CONTROL_TOPIC
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.contents import CheckpointOffsets
from curbcast.streams.checkpoint.offset_tracker import SHARDED_TOPIC_KINDS
from curbcast.streams.checkpoint.state_metadata import StateMetadata, StateMismatch
from curbcast.streams.kafka.partition_log import PartitionLog, make_random_access_consumer, open_partition_logs
from curbcast.streams.kafka.records import PartitionKey, RecordFingerprint, describe_partition, format_partition_name
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS


class LogTruncation(NamedTuple):
    key: PartitionKey
    topic_kind: str
    stored_offset: int
    resume_offset: int

    def describe(self) -> str:
        remediation = "Publish the lost events again, if you can: duplicates are dropped"
        if self.topic_kind == CONTROL_TOPIC:
            remediation = "Repeat any recent `curbcast erase` or `curbcast seed`"
        return (
            f"{describe_partition(self.key)} was truncated: Kafka lost records that had been read, before offset "
            f"{self.stored_offset}. Reading resumes at offset {self.resume_offset}, so no record in the log is "
            f"skipped. {remediation}."
        )


def realign_offsets(
    settings: Settings,
    metadata: StateMetadata,
    topic_kinds: Mapping[str, str],
    offsets_by_scope: Mapping[int, CheckpointOffsets],
    unavailable_partitions: Collection[PartitionKey] = (),
) -> list[LogTruncation]:
    """Rewind, in place, each offset of `offsets_by_scope` that its log no longer matches, and return the truncations.

    `unavailable_partitions` are skipped. Raises `StateMismatch` if retention has deleted unread records.
    """
    scopes_by_partition = {}
    for topic, kind in topic_kinds.items():
        for partition in range(metadata.topics[topic].partition_count):
            scopes = {
                scope: scope_offsets
                for scope, scope_offsets in offsets_by_scope.items()
                if kind not in SHARDED_TOPIC_KINDS or scope == partition % metadata.shard_count
            }
            if scopes and (topic, partition) not in unavailable_partitions:
                scopes_by_partition[topic, partition] = scopes
    truncations = []
    with closing(make_random_access_consumer(settings)) as consumer:
        logs = open_partition_logs(consumer, list(scopes_by_partition))
        for log, (key, scopes) in zip(logs, scopes_by_partition.items(), strict=True):
            truncations += _realign_partition(log, key, topic_kinds[key[0]], metadata, scopes)
    return truncations


def find_resume_offset(log: PartitionLog, offset: int, fingerprint: RecordFingerprint | None) -> int | None:
    """Return where to resume if `log` has lost records before `offset`, which was stored with `fingerprint`."""
    if fingerprint is None or fingerprint.offset < log.first_offset:
        return log.first_offset if offset > log.end_offset else None
    record = log.read_fingerprint(fingerprint.offset)
    if record == fingerprint:
        # The record may precede transaction markers, which can be lost without it.
        successor = log.read_fingerprint(record.offset + 1) if record.offset + 1 < offset else None
        return record.offset + 1 if offset > (successor.offset if successor else log.end_offset) else None
    if record and record.leader_epoch <= fingerprint.leader_epoch:
        # Either compaction removed the record, or it was replaced and the epochs cannot tell from where.
        return None if record.offset > fingerprint.offset else log.first_offset
    epoch_end_offset = _find_epoch_end_offset(log, fingerprint.leader_epoch)
    successor = log.read_fingerprint(epoch_end_offset)
    if fingerprint.offset < (successor.offset if successor else log.end_offset):
        # Compaction removed the last record of the epoch.
        return successor.offset if successor and successor.offset < offset else None
    resume_offset = _find_divergence_offset(log, fingerprint, epoch_end_offset)
    return resume_offset if resume_offset < offset else None


def _find_divergence_offset(log: PartitionLog, fingerprint: RecordFingerprint, epoch_end_offset: int) -> int:
    """Return an offset before which `log` is unchanged, given that it has lost the record `fingerprint`."""
    survivor = log.read_fingerprint(epoch_end_offset - 1) if epoch_end_offset > log.first_offset else None
    if survivor is None or survivor.leader_epoch < 0:
        return log.first_offset
    if survivor.leader_epoch < fingerprint.leader_epoch:
        # The whole epoch is lost, and its leader may have had fewer records of the previous one than this log has.
        return _find_epoch_end_offset(log, survivor.leader_epoch - 1)
    # A cluster that was restored from a snapshot repeats an epoch, but its new records have later timestamps.
    return min(epoch_end_offset, log.find_offset_after(fingerprint.published_at_ms))


def _find_epoch_end_offset(log: PartitionLog, leader_epoch: int) -> int:
    """Return the offset after the last record in `log` whose epoch is at most `leader_epoch`."""

    def is_in_later_epoch(offset: int) -> bool:
        record = log.read_fingerprint(offset)
        return record is None or record.leader_epoch > leader_epoch

    return log.first_offset + bisect_left(range(log.first_offset, log.end_offset), True, key=is_in_later_epoch)


def _realign_partition(
    log: PartitionLog, key: PartitionKey, kind: str, metadata: StateMetadata, scopes: Mapping[int, CheckpointOffsets]
) -> list[LogTruncation]:
    name = format_partition_name(key)
    offsets = {scope: stored.offsets.get(name, metadata.get_start_offset(*key)) for scope, stored in scopes.items()}
    if kind != CONTROL_TOPIC and 0 <= min(offsets.values()) < log.first_offset:
        raise StateMismatch(
            f"{describe_partition(key)} no longer has offset {min(offsets.values())}: Kafka dropped unread records. "
            "Run `curbcast recover` to continue with the remaining records"
        )
    resume_offsets = {}
    for scope, stored in scopes.items():
        resume_offset = find_resume_offset(log, offsets[scope], stored.fingerprints.get(name))
        if resume_offset is not None:
            resume_offsets[scope] = resume_offset
            stored.offsets[name] = resume_offset
        _refresh_fingerprint(log, name, stored)
    if not resume_offsets:
        return []
    if kind == BROADCAST_EVENTS and BROADCAST_SCOPE in resume_offsets:
        published_offsets = [offsets.get(shard, 0) for shard in range(metadata.shard_count)]
        if min(published_offsets) < offsets[BROADCAST_SCOPE]:
            scopes[BROADCAST_SCOPE].reemit_until_ms = scopes[BROADCAST_SCOPE].newest
    return [LogTruncation(key, kind, max(offsets.values()), min(resume_offsets.values()))]


def _refresh_fingerprint(log: PartitionLog, name: str, stored: CheckpointOffsets) -> None:
    """Replace the fingerprint of the partition `name` in `stored`, if it is missing or its record is not in `log`."""
    fingerprint = stored.fingerprints.pop(name, None)
    if not (
        fingerprint
        and fingerprint.offset >= log.first_offset
        and log.read_fingerprint(fingerprint.offset) == fingerprint
    ):
        offset = stored.offsets.get(name, 0)
        fingerprint = log.read_fingerprint(offset - 1) if offset > log.first_offset else None
    if fingerprint:
        stored.fingerprints[name] = fingerprint
