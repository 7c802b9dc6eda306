"""Decodes batches of one input topic's records to events."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import msgspec

from curbcast.schemas.catalog import (
    EVENT_FIELDS,
    LIFECYCLE_STAGES,
    OUTCOME_FIELDS,
    TABLE_TOPICS,
    get_event_factory,
    get_start_event_fields,
    get_topic_name,
)
from curbcast.schemas.decoding.column_converter import ColumnConverter
from curbcast.schemas.decoding.explode import explode_rows
from curbcast.schemas.decoding.field_extractor import (
    Column,
    ExtractedColumns,
    get_nested,
    parse_json_text,
)
from curbcast.schemas.decoding.lenient_extractor import LenientExtractor
from curbcast.schemas.decoding.native_json import NativeJsonDecoder
from curbcast.schemas.decoding.repeated_hour import RepeatedTimeDetector, TimestampsGetter, resolve_repeated_times
from curbcast.schemas.decoding.schema_headers import get_prefixed_key, get_prefixed_values
from curbcast.schemas.decoding.schema_registry import RegistryDeserializer, has_schema_header
from curbcast.schemas.errors import BadRecord
from curbcast.schemas.extra_values import build_extras_column
from curbcast.schemas.mapping.rules import RECORD_KEY, FieldRule, TableMapping
from curbcast.schemas.ping_columns import CourierInterner
from curbcast.schemas.skip_rules import FieldPath, SkipCondition, SkipRule

# Returns the Kafka key of the record at an index of the batch.
type KeyGetter = Callable[[int], bytes | None]


class DecodeResult(msgspec.Struct):
    """The events of a batch, and its invalid records as (index, reason) in index order.

    `record_indexes` holds each event's record index. It is None if every record gave exactly one event.
    A record has at most one error. An exploded record can have both an error and the events of its valid elements.
    """

    # A list, or the `PingRows` of `decode_pings`.
    events: Any
    record_indexes: list[int] | None
    errors: list[tuple[int, str]]
    # By `table.field`, for extra fields: how many values were invalid, and are missing from their events.
    invalid_value_counts: dict[str, int] = {}


class TopicDecoder:
    """Decodes the records of `topic` with `table_mapping`. A record's result does not depend on its batch.

    `registry` deserializes schema registry records. `error_hint` is appended to every rejection reason.
    """

    def __init__(
        self,
        table_mapping: TableMapping,
        topic: str,
        registry: RegistryDeserializer | None = None,
        error_hint: str = "",
    ) -> None:
        self.canonical_topic = get_topic_name(table_mapping.table)
        self.table = table_mapping.table
        self.extra_fields = [rule.field for rule in table_mapping.extra_rules]
        self.topic = topic
        self._table_mapping = table_mapping
        self._error_hint = error_hint
        self._create_event = get_event_factory(self.table)
        self._registry = registry
        self._is_wide = table_mapping.maps_wide_rows
        self._rules = table_mapping.get_rules(self._is_wide)
        self._built_in_rules = [rule for rule in self._rules if not rule.field.is_extra]
        self._detectors = {
            rule.field.name: RepeatedTimeDetector(rule.options.timezone_converter.timezone_name)
            for rule in self._rules
            if rule.field.kind == "time"
        }
        self._converters = {rule.field.name: ColumnConverter(rule) for rule in self._rules}
        self._second_fold_converters = {}
        for rule in self._rules:
            if detector := self._detectors.get(rule.field.name):
                second_fold_rule = rule.replace_options(timezone_converter=detector.second_fold_converter)
                self._second_fold_converters[rule.field.name] = ColumnConverter(second_fold_rule)
                self._converters[rule.field.name] = ColumnConverter(rule.replace_options(timezone_converter=detector))
        has_explicit_rules = any(rule.is_explicit for rule in table_mapping.rules.values())
        self._explode_path = table_mapping.explode_path
        is_native = not (
            has_explicit_rules or table_mapping.skip_rules or table_mapping.envelopes or self._explode_path
        )
        self._native_decoder = NativeJsonDecoder(table_mapping) if is_native else None
        self._is_native_record_an_event = self.table in TABLE_TOPICS and not self.extra_fields
        paths = table_mapping.get_source_paths(self._is_wide)
        if self._explode_path:
            paths.append(self._explode_path)
        self._key_paths = {path for path in paths if path[0] == RECORD_KEY}
        value_paths = [path for path in paths if path[0] != RECORD_KEY]
        self._extractor = LenientExtractor(value_paths, table_mapping.envelopes, table_mapping.extra_only_paths)

    def decode_values(
        self, values: list[bytes | None], get_key: KeyGetter, get_timestamps: TimestampsGetter | None = None
    ) -> DecodeResult:
        """Decode the record `values`, calling `get_key` only if the mapping reads keys.

        `get_timestamps` is called only for a local time in a repeated hour, which without it is the first occurrence.
        Tombstones and skipped records give neither an event nor an error. Raises only `RegistryUnavailable`.
        """
        return self._decode_records(values, get_key, get_timestamps, interner=None)

    def decode_pings(
        self,
        values: list[bytes | None],
        get_key: KeyGetter,
        get_timestamps: TimestampsGetter | None,
        interner: CourierInterner,
    ) -> DecodeResult:
        """Like `decode_values` for a topic of pings, but the events are rows with the indexes of `interner`."""
        result = self._decode_records(values, get_key, get_timestamps, interner)
        if isinstance(result.events, list):
            result.events = interner.pack_pings(result.events)
        return result

    def decode_messages(self, messages: Sequence[Any]) -> DecodeResult:
        """Call `decode_values` with the values, keys and timestamps of the Kafka `messages`."""

        def get_timestamps() -> list[int]:
            return [message.timestamp()[1] for message in messages]

        if self._registry:
            values = get_prefixed_values(messages)
            return self.decode_values(values, lambda index: get_prefixed_key(messages[index]), get_timestamps)
        values = [message.value() for message in messages]
        return self.decode_values(values, lambda index: messages[index].key(), get_timestamps)

    def find_absent_skip_fields(self, values: list[bytes | None]) -> list[SkipCondition]:
        """Return the required skip conditions whose field none of the record `values` has, such as a misspelled one."""
        extracted = self._extractor.extract_columns(list(filter(None, values)), self._registry)
        if self._explode_path:
            explode_rows(extracted, self._explode_path)
        present_paths = self._key_paths | {
            path for path, column in extracted.columns.items() if any(value is not None for value in column)
        }
        conditions = self._table_mapping.get_required_skip_conditions() if extracted.row_count else []
        return [condition for condition in conditions if present_paths.isdisjoint(condition.paths)]

    def _decode_records(
        self,
        values: list[bytes | None],
        get_key: KeyGetter,
        get_timestamps: TimestampsGetter | None,
        interner: CourierInterner | None,
    ) -> DecodeResult:
        """With an `interner`, columns of valid pings become rows directly."""
        if self._native_decoder and (records := self._native_decoder.decode_records(values)):
            if self._is_native_record_an_event:
                return DecodeResult(records, None, [])
            return self._convert_native_records(self._native_decoder, records, interner)
        # `all` is the cheaper scan, and is enough for most batches.
        if not all(values) and None in values:
            return self._decode_without_tombstones(values, get_key, get_timestamps, interner)
        extracted = self._extractor.extract_columns(values, self._registry)
        if extracted.row_count:
            if self._key_paths:
                self._add_key_columns(extracted, get_key)
            if self._explode_path:
                explode_rows(extracted, self._explode_path)
            for skip_rule in self._table_mapping.skip_rules:
                _drop_skipped_rows(extracted, skip_rule)
        if extracted.row_count:
            result = self._build_events(extracted, get_timestamps, interner)
        else:
            result = DecodeResult([], [], extracted.errors)
        # Several elements of one record can be invalid.
        errors = sorted(dict(reversed(result.errors)).items())
        result.errors = [(index, reason + self._error_hint) for index, reason in errors]
        return result

    def _convert_native_records(
        self, decoder: NativeJsonDecoder, records: list[Any], interner: CourierInterner | None
    ) -> DecodeResult:
        extra_columns, invalid_counts = self._convert_extra_columns(decoder.read_extra_columns(records))
        if interner:
            return DecodeResult(interner.pack_pings(records, extra_columns), None, [], invalid_counts)
        return DecodeResult(decoder.build_events(records, extra_columns), None, [], invalid_counts)

    def _convert_extra_columns(self, source_columns: dict[str, Column]) -> tuple[dict[str, Column], dict[str, int]]:
        """Return the canonical form of `source_columns`, with None for an invalid value, and the counts of those."""
        columns = {}
        invalid_counts = {}
        for name, column in source_columns.items():
            errors: dict[int, str] = {}
            is_constant = not self._table_mapping.rules[name].paths
            columns[name] = column if is_constant else self._converters[name].convert_column(column, errors)
            if errors:
                invalid_counts[f"{self.table}.{name}"] = len(errors)
        return columns, invalid_counts

    def _decode_without_tombstones(
        self,
        values: list[bytes | None],
        get_key: KeyGetter,
        get_timestamps: TimestampsGetter | None,
        interner: CourierInterner | None,
    ) -> DecodeResult:
        kept_indexes = [index for index, value in enumerate(values) if value is not None]
        kept_values = [values[index] for index in kept_indexes]
        get_kept_timestamps = partial(_select_timestamps, get_timestamps, kept_indexes) if get_timestamps else None
        result = self._decode_records(
            kept_values, lambda index: get_key(kept_indexes[index]), get_kept_timestamps, interner
        )
        if result.record_indexes is None:
            record_indexes = kept_indexes
        else:
            record_indexes = [kept_indexes[index] for index in result.record_indexes]
        errors = [(kept_indexes[index], reason) for index, reason in result.errors]
        return DecodeResult(result.events, record_indexes, errors, result.invalid_value_counts)

    def _add_key_columns(self, extracted: ExtractedColumns, get_key: KeyGetter) -> None:
        keys = [self._decode_key(get_key(index)) for index in extracted.get_record_indexes()]
        for path in self._key_paths:
            # A key is plain text, unless the path leads into it.
            nested_path = path[1:]
            extracted.columns[path] = get_nested(list(map(parse_json_text, keys)), nested_path) if nested_path else keys

    def _decode_key(self, key: bytes | None) -> Any:
        try:
            if key and self._registry and has_schema_header(key):
                key = self._registry.deserialize_record(key)
            return key.decode() if type(key) is bytes else key
        except BadRecord, UnicodeError:
            return None

    def _convert_columns(
        self, extracted: ExtractedColumns, row_errors: dict[int, str], get_timestamps: TimestampsGetter | None
    ) -> dict[str, Column]:
        """Return each built-in field's canonical column. Reasons for invalid values are added to `row_errors`."""
        columns = {
            rule.field.name: _convert_field(rule, self._converters, extracted, row_errors)
            for rule in self._built_in_rules
        }
        repeated_names = [name for name, detector in self._detectors.items() if detector.take_detection()]
        if repeated_names and get_timestamps:
            second_fold_columns = {
                name: _convert_field(self._table_mapping.rules[name], self._second_fold_converters, extracted, {})
                for name in repeated_names
            }
            resolve_repeated_times(
                self._table_mapping.table,
                columns,
                second_fold_columns,
                _select_timestamps(get_timestamps, extracted.get_record_indexes()),
            )
        return columns

    def _build_events(
        self, extracted: ExtractedColumns, get_timestamps: TimestampsGetter | None, interner: CourierInterner | None
    ) -> DecodeResult:
        row_errors: dict[int, str] = {}
        columns = self._convert_columns(extracted, row_errors, get_timestamps)
        extra_columns, invalid_counts = self._convert_extra_columns(
            {rule.field.name: _select_column(rule, extracted) for rule in self._table_mapping.extra_rules}
        )
        if interner and not row_errors:
            rows = interner.pack_columns(columns | extra_columns)
            return DecodeResult(rows, extracted.record_indexes, extracted.errors, invalid_counts)
        if extra_columns:
            columns["extras"] = build_extras_column(extra_columns)
        if not (row_errors or self._is_wide):
            try:
                events = list(map(self._create_event, *columns.values(), strict=False))
                return DecodeResult(events, extracted.record_indexes, extracted.errors, invalid_counts)
            except ValueError:
                # An event's `__post_init__` rejected it. The loop below finds out which.
                pass
        build_row_events = self._make_wide_row_splitter(list(columns)) if self._is_wide else self._build_single_event
        row_record_indexes = extracted.get_record_indexes()
        events = []
        event_record_indexes = []
        for row, values in enumerate(zip(*columns.values(), strict=True)):
            if row in row_errors:
                continue
            try:
                for event in build_row_events(values):
                    events.append(event)
                    event_record_indexes.append(row_record_indexes[row])
            except ValueError as error:
                row_errors[row] = str(error)
        errors = extracted.errors + [(row_record_indexes[row], reason) for row, reason in row_errors.items()]
        return DecodeResult(events, event_record_indexes, errors, invalid_counts)

    def _build_single_event(self, values: tuple[Any, ...]) -> list[Any]:
        return [self._create_event(*values)]

    def _make_wide_row_splitter(self, field_names: list[str]) -> Callable[[tuple[Any, ...]], list[Any]]:
        """Return a function from a wide row's values, which are those of `field_names`, to its events.

        An updated row repeats its earlier events, which the engine deduplicates.
        """
        table = self._table_mapping.table
        create_event = self._create_event
        start_stage, *outcome_stages = LIFECYCLE_STAGES[table]
        start_only_fields = get_start_event_fields(table)
        start_fields = [name for name in (*EVENT_FIELDS[table], "extras") if name in field_names]
        missing_start_message = self._table_mapping.rules[f"{start_stage}_at"].missing_message

        def split_row(values: tuple[Any, ...]) -> list[Any]:
            row = dict(zip(field_names, values, strict=True))
            ids = {name: row[name] for name in OUTCOME_FIELDS[table]}
            outcomes = [
                create_event(type=stage, ts=ts, **ids) for stage in outcome_stages if (ts := row[f"{stage}_at"])
            ]
            if ts := row[f"{start_stage}_at"]:
                return [create_event(type=start_stage, ts=ts, **{name: row[name] for name in start_fields}), *outcomes]
            if not outcomes or any(row[name] is not None for name in start_only_fields):
                raise BadRecord(missing_start_message)
            return outcomes

        return split_row


def _select_timestamps(get_timestamps: TimestampsGetter, record_indexes: Sequence[int]) -> list[int]:
    timestamps_ms = get_timestamps()
    return [timestamps_ms[index] for index in record_indexes]


def _convert_field(
    rule: FieldRule, converters: dict[str, ColumnConverter], extracted: ExtractedColumns, row_errors: dict[int, str]
) -> Column:
    column = _select_column(rule, extracted)
    return converters[rule.field.name].convert_column(column, row_errors) if rule.paths else column


def _select_column(rule: FieldRule, extracted: ExtractedColumns) -> Column:
    """Return the source values that `rule` reads from `extracted`, or its constant."""
    if not rule.paths:
        return [rule.constant] * extracted.row_count
    if rule.is_joined:
        return list(map(rule.join_values, zip(*(extracted.columns[path] for path in rule.paths), strict=True)))
    return _coalesce_columns(rule.paths, extracted)


def _coalesce_columns(paths: tuple[FieldPath, ...], extracted: ExtractedColumns) -> Column:
    """Return each row's first value at `paths` that is not null, empty or NaN."""
    column = extracted.columns[paths[0]]
    for path in paths[1:]:
        column = [
            fallback if value is None or value == "" or value != value else value
            for value, fallback in zip(column, extracted.columns[path], strict=True)
        ]
    return column


def _evaluate_condition(condition: SkipCondition, extracted: ExtractedColumns) -> list[bool]:
    column = _coalesce_columns(condition.paths, extracted)
    value_types = set(map(type, column)) - {type(None)}
    # Each distinct value is tested once, which needs hashable values of a single type, because True == 1.
    if len(value_types) <= 1 and value_types <= {str, int, bool}:
        results = {value: condition.matches_value(value) for value in set(column)}
        return list(map(results.__getitem__, column))
    return list(map(condition.matches_value, column))


def _drop_skipped_rows(extracted: ExtractedColumns, skip_rule: SkipRule) -> None:
    masks = [_evaluate_condition(condition, extracted) for condition in skip_rule.conditions]
    if not all(map(any, masks)):
        return
    keep_mask = [not all(matches) for matches in zip(*masks, strict=True)]
    extracted.record_indexes = list(compress(extracted.get_record_indexes(), keep_mask))
    extracted.columns = {path: list(compress(column, keep_mask)) for path, column in extracted.columns.items()}
    extracted.row_count = len(extracted.record_indexes)
