"""Reads the dead-letter topic, and replays selected records into their source topics."""

from base64 import b64decode, b64encode
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from curbcast.schemas.decoding import TopicDecoder, build_topic_decoders
from curbcast.schemas.erasure import ErasureFilter, format_topic_key
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.predictions import DEAD_LETTERS_TOPIC, DeadLetter
from curbcast.schemas.settings import Settings, parse_duration_ms
from curbcast.streams.kafka.clients import CheckedProducer, fetch_cluster_metadata, make_admin_client
from curbcast.streams.kafka.control_topic import read_erasures
from curbcast.streams.kafka.topic_reader import TopicReader
from curbcast.streams.kafka.topics import describe_topics
from curbcast.streams.source.wall_clock import get_wall_clock_ms

REPLAYED = "sent again"


class EditableDeadLetter(DeadLetter, omit_defaults=True):
    """A dead letter as `--show` prints it. A UTF-8 payload is in `value`, which then replaces `value_base64`."""

    value: str | None = None


def read_dead_letters(settings: Settings, topic: str | None, reason: str | None) -> Iterator[DeadLetter]:
    """Yield the dead letters whose topic and reason contain the substrings `topic` and `reason`, without duplicates."""
    seen_hashes: set[int] = set()
    with closing(TopicReader(settings, settings.topic(DEAD_LETTERS_TOPIC))) as reader:
        for message in reader.iter_messages():
            try:
                letter = msgspec.json.decode(message.value() or b"", type=DeadLetter)
            except ValueError:
                raise CurbcastError(f"{reader.topic} offset {message.offset()} is not a dead letter") from None
            letter_hash = hash((letter.topic, letter.partition, letter.offset, letter.value_base64))
            if letter_hash not in seen_hashes and (topic or "") in letter.topic and (reason or "") in letter.reason:
                seen_hashes.add(letter_hash)
                yield letter


def decode_dead_letter(letter: DeadLetter) -> EditableDeadLetter:
    """Return a copy of `letter` with its payload as text, if that is valid UTF-8."""
    editable = EditableDeadLetter(*msgspec.structs.astuple(letter))
    with suppress(UnicodeDecodeError):
        editable.value = b64decode(letter.value_base64).decode()
        editable.value_base64 = ""
    return editable


def load_edited_dead_letters(path: Path) -> list[DeadLetter]:
    """Parse the `--show` output at `path`. Raises `CurbcastError` with the number of the first invalid line."""
    letters: list[DeadLetter] = []
    for line_number, line in enumerate(path.read_bytes().removeprefix(BOM_UTF8).splitlines(), start=1):
        if not line.strip():
            continue
        try:
            letter = msgspec.json.decode(line, type=EditableDeadLetter)
            # Invalid base64 must fail here, before any record is replayed.
            b64decode(letter.value_base64)
            b64decode(letter.key_base64 or "")
        except ValueError as error:
            raise CurbcastError(f"{path} line {line_number} is not in the format of --show: {error}") from None
        if letter.value is not None:
            letter.value_base64 = b64encode(letter.value.encode()).decode()
        letters.append(letter)
    return letters


def replay_dead_letters(settings: Settings, letters: Iterable[DeadLetter], allow_mapped_topics: bool) -> Counter[str]:
    """Send the records of `letters` to their source topics, and return the count of each result.

    A record is skipped if it would be rejected again, if an erasure covers it, or if its topic comes from a mapping
    and `allow_mapped_topics` is False.
    """
    decoders_by_topic: dict[str, list[TopicDecoder]] = {}
    for decoder in build_topic_decoders(settings).values():
        decoders_by_topic.setdefault(decoder.topic, []).append(decoder)
    native_topics = {settings.topic(name) for name in build_topic_decoders(settings)}
    erasure_check = _ErasureCheck(settings, decoders_by_topic)
    producer = CheckedProducer(settings)
    result_counts: Counter[str] = Counter()
    for letter in letters:
        value = b64decode(letter.value_base64)
        key = None if letter.key_base64 is None else b64decode(letter.key_base64)
        if letter.topic not in decoders_by_topic:
            result = f"skipped: {letter.topic} is not an input topic under these settings"
        elif not (allow_mapped_topics or letter.topic in native_topics):
            result = f"skipped: {letter.topic} may have other consumers; pass --into-own-topics to write to it"
        elif letter.cut:
            result = "skipped: the record was truncated"
        elif reason := _find_rejection_reason(settings, decoders_by_topic[letter.topic], value, key):
            result = f"skipped: {reason}"
        elif erasure_check.is_erased(letter, value, key):
            result = "skipped: its courier was erased"
        else:
            result = REPLAYED
            producer.send_record(letter.topic, value, key)
        result_counts[result] += 1
    producer.flush()
    return result_counts


class _ErasureCheck:
    """A replayed record gets a new offset, which no erasure covers, so its original offset is checked first."""

    def __init__(self, settings: Settings, decoders_by_topic: dict[str, list[TopicDecoder]]) -> None:
        self._decoders_by_topic = decoders_by_topic
        self._filter = ErasureFilter(erasure.request for erasure in read_erasures(settings))
        topics = decoders_by_topic.keys() & fetch_cluster_metadata(settings).topics
        descriptions = describe_topics(make_admin_client(settings), topics) if topics else {}
        self._topic_keys = {topic: format_topic_key(topic, info.id) for topic, info in descriptions.items()}

    def is_erased(self, letter: DeadLetter, value: bytes, key: bytes | None) -> bool:
        """Return whether an erasure covers an event in `value` and `key`, at the position that `letter` names."""
        topic_key = self._topic_keys.get(letter.topic, "")
        return any(
            self._filter.find_erasure(event, topic_key, letter.partition, letter.offset)
            for decoder in self._decoders_by_topic[letter.topic]
            for event in decoder.decode_values([value], lambda _: key).events
        )


def _find_rejection_reason(
    settings: Settings, decoders: list[TopicDecoder], value: bytes, key: bytes | None
) -> str | None:
    max_timestamp_ms = get_wall_clock_ms() + parse_duration_ms(settings.max_future)
    for decoder in decoders:
        decoded = decoder.decode_values([value], lambda _: key)
        if decoded.errors:
            _, reason = decoded.errors[0]
            return reason
        if any(event.ts > max_timestamp_ms for event in decoded.events):
            return "`ts` is still in the future"
    return None
