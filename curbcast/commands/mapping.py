"""`curbcast mapping`: proposes a mapping for a sample, and shows the events that a mapping gives."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import msgspec

from curbcast.commands._table_options import add_table_options, build_history
from curbcast.schemas.catalog import TABLE_NAMES, TABLE_TOPICS, get_topic_name
from curbcast.schemas.errors import CurbcastError, escape_control_characters
from curbcast.schemas.settings import Settings

EXAMPLE = """curbcast mapping --orders orders.csv --topic pings=fleet.gps --timezone Europe/Berlin > fleet.toml
  curbcast mapping --mapping fleet.toml --orders orders.csv --timezone Europe/Berlin   # preview a file
  curbcast mapping --mapping fleet.toml                                                # preview its topics"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--topic",
        metavar="KIND=TOPIC",
        action="append",
        default=[],
        help="propose from a topic's latest records; KIND is pings, orders, trips, reports or a source; repeatable",
    )
    parser.add_argument("--propose", action="store_true", help="propose a new mapping even if one is set")
    parser.add_argument("--show", action="store_true", help="print the --mapping file, such as a built-in one")
    parser.add_argument("--events", type=int, default=5, metavar="N", help="how many events to show (default: 5)")
    add_table_options(parser)


def run(args: argparse.Namespace, settings: Settings) -> None:
    from tempfile import TemporaryDirectory

    from curbcast.schemas.mapping import read_mapping_text

    if args.events < 0:
        raise CurbcastError(f"--events must be 0 or more, not {args.events}")
    if args.show:
        if settings.mapping is None:
            raise CurbcastError("--show needs --mapping")
        print(*map(escape_control_characters, read_mapping_text(settings.mapping).expandtabs().splitlines()), sep="\n")
    elif settings.mapping and not (args.propose or args.topic):
        _preview_mapping(args, settings, sys.stdout)
    else:
        text = _propose_mapping(args, settings)
        print(text, end="", flush=True)
        with TemporaryDirectory() as temporary_directory:
            proposal_path = Path(temporary_directory, "proposal")
            proposal_path.write_text(text, "utf-8")
            try:
                _preview_mapping(args, msgspec.structs.replace(settings, mapping=str(proposal_path)), sys.stderr)
            except CurbcastError as error:
                raise CurbcastError(f"the proposal is incomplete: {error}") from None


def _propose_mapping(args: argparse.Namespace, settings: Settings) -> str:
    from curbcast.schemas.definitions import load_feature_definitions
    from curbcast.schemas.mapping.inference import infer_mapping
    from curbcast.transfer.samples import decode_sample_messages, fetch_latest_messages, sample_file_rows

    topics = {table: topic for table, _, topic in (pair.partition("=") for pair in args.topic)}
    tables = build_history(args, settings).tables
    definitions = load_feature_definitions(settings)
    definitions.validate_source_names(tables.sources)
    kinds = [*TABLE_TOPICS, *definitions.source_names]
    if not (all(topics.values()) and topics.keys() <= set(kinds)):
        raise CurbcastError(f"--topic takes KIND=TOPIC, where KIND is one of {', '.join(kinds)}")
    sections = []
    for table in (*TABLE_NAMES, *definitions.source_names):
        if topic := topics.get(table):
            messages = fetch_latest_messages(settings, topic)
            records = decode_sample_messages(messages, settings)
        elif tables.get_paths(table):
            paths = tables.list_files(table)
            records = sample_file_rows(paths[0]) if paths else []
        else:
            continue
        if not records:
            raise CurbcastError(f"{topic or tables.get_paths(table)[0]} has no record from which to infer a mapping")
        extra_names = [field.name for field in definitions.get_fields(table)]
        sections.append(infer_mapping(table, records, topic, settings.timezone, extra_names))
    if not sections:
        raise CurbcastError("name a sample, such as --orders FILE or --topic pings=NAME; or a --mapping to preview")
    return "\n".join(["# Proposed from a sample. Check each line; docs/mappings.md has the reference.\n", *sections])


def _preview_mapping(args: argparse.Namespace, settings: Settings, output: TextIO) -> None:
    from itertools import chain, islice

    from curbcast.schemas.batch import get_timestamp
    from curbcast.schemas.mapping import load_table_mappings

    if has_files := bool(build_history(args, settings).tables.table_names):
        with build_history(args, settings).read_tables() as history:
            event_batches = (
                sorted(
                    [*batch.pings.list_pings(), *(envelope.event for envelope in batch.envelopes)], key=get_timestamp
                )
                for batch in history.iter_batches()
            )
            _print_events(islice(chain.from_iterable(event_batches), args.events), settings, output)
    if args.topic or not has_files:
        tables = [table for table, mapping in load_table_mappings(settings).items() if mapping.topic]
        if not tables:
            raise CurbcastError("the mapping names no `topic`, so name a file to preview, such as --orders FILE")
        failed_tables = [table for table in tables if not _preview_topic(table, args.events, settings, output)]
        if failed_tables:
            raise CurbcastError(f"most records are bad for {', '.join(failed_tables)}")


def _preview_topic(table: str, event_count: int, settings: Settings, output: TextIO) -> bool:
    """Print up to `event_count` events of the topic of `table`, and return False if most records are invalid."""
    from curbcast.schemas.decoding import build_topic_decoders
    from curbcast.schemas.decoding.schema_headers import get_prefixed_values
    from curbcast.transfer.samples import fetch_latest_messages

    decoder = build_topic_decoders(settings)[get_topic_name(table)]
    messages = fetch_latest_messages(settings, decoder.topic)
    decoded = decoder.decode_messages(messages)
    used_indexes = range(len(messages)) if decoded.record_indexes is None else decoded.record_indexes
    used_count = len(set(used_indexes).difference(index for index, _ in decoded.errors))
    invalid_count = len(decoded.errors)
    counts = f"{used_count:,} used, {len(messages) - used_count - invalid_count:,} skipped, {invalid_count:,} bad"
    print(f"{decoder.topic} as {table}: the latest {len(messages):,} records: {counts}", file=sys.stderr)
    for reason, count in Counter(reason for _, reason in decoded.errors).most_common():
        print(escape_control_characters(f"  {count:,} bad: {reason}"), file=sys.stderr)
    for field_name, count in decoded.invalid_value_counts.items():
        print(f"  {count:,} treated as missing: invalid values of {field_name}", file=sys.stderr)
    for condition in decoder.find_absent_skip_fields(get_prefixed_values(messages)):
        note = f"  note: no record has {condition.label}, which the mapping's `skip` reads"
        print(escape_control_characters(note), file=sys.stderr)
    _print_events(decoded.events[:event_count], settings, output)
    return invalid_count <= used_count


def _print_events(events: Iterable[Any], settings: Settings, output: TextIO) -> None:
    """Print `events` as valid input JSON, with local times, which make a wrong time zone or unit obvious."""
    from datetime import datetime
    from zoneinfo import ZoneInfo

    from curbcast.schemas.batch import OdCounts
    from curbcast.schemas.extra_values import flatten_event

    fields: dict[str, Any]
    for event in events:
        if isinstance(event, OdCounts):
            fields = {
                "interval_start": event.interval_start,
                "pairs": len(event.counts),
                "count": int(event.counts.sum()),
            }
        else:
            fields = flatten_event(event)
        time_names = {"ts", "pickup_by", "deliver_by", "interval_start"}.intersection(event.__struct_fields__)
        for name in fields.keys() & time_names:
            fields[name] = datetime.fromtimestamp(fields[name] / 1000, ZoneInfo(settings.timezone))
        print(escape_control_characters(msgspec.json.encode(fields).decode()), file=output)
