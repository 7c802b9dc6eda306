"""`curbcast skew`: recomputes the inputs of logged predictions from history, and reports each feature's mismatch."""

import argparse
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import msgspec

from curbcast.commands._argument_types import parse_positive_integer
from curbcast.commands._table_options import add_table_options, build_history
from curbcast.schemas.errors import CurbcastError, escape_control_characters
from curbcast.schemas.predictions import FEATURE_LOG_TOPIC, FeatureLog
from curbcast.schemas.settings import Settings

if TYPE_CHECKING:
    from curbcast.offline.skew import TaskSkew

EXAMPLE = "curbcast skew --features features.toml --models trained --from 2026-03-01"

_DEFAULT_RECORD_LIMIT = 20_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", type=Path, metavar="FILE", help="log records as JSON Lines (default: from Kafka)")
    parser.add_argument("--from", dest="start", metavar="TIME", help="ignore predictions before this time")
    parser.add_argument(
        "--limit",
        type=parse_positive_integer,
        default=_DEFAULT_RECORD_LIMIT,
        metavar="N",
        help="compare the last N log records (default: %(default)s)",
    )
    parser.add_argument(
        "--max-mismatch",
        type=_parse_share,
        default=1.0,
        metavar="SHARE",
        help="exit with status 1 if a feature differs in more than this share of the predictions",
    )
    parser.add_argument("--json", action="store_true", help="print every feature's counts as JSON")
    add_table_options(parser)


def run(args: argparse.Namespace, settings: Settings) -> int:
    from curbcast.commands.export import export_topics
    from curbcast.offline.backtest import load_backtest_models
    from curbcast.offline.skew import measure_skew
    from curbcast.schemas.tables import parse_time

    start_ms = 0 if args.start is None else parse_time(args.start, settings)
    # The log is read first, so that the history includes every event that precedes it.
    records = deque((record for record in _iter_log_records(args.log, settings) if record.ts >= start_ms), args.limit)
    if not records:
        location = args.log or settings.topic(FEATURE_LOG_TOPIC)
        raise CurbcastError(f"{location} has no record to compare: run the workers with `log_features` above 0")
    models = load_backtest_models(settings, sorted({record.task for record in records}), [])
    with TemporaryDirectory(prefix="curbcast-skew-") as export_directory:
        if not build_history(args, settings).tables.table_names:
            parser = argparse.ArgumentParser()
            add_table_options(parser)
            with redirect_stdout(sys.stderr):
                parser.parse_args(export_topics(settings, export_directory), namespace=args)
        results = measure_skew(records, build_history(args, settings).iter_batches(), settings, models)
    if args.json:
        print(msgspec.json.encode(results).decode())
    else:
        for task_name, result in results.items():
            _print_result(task_name, result)
    if not any(result.compared_count for result in results.values()):
        raise CurbcastError("the history reproduces none of the logged predictions")
    shares = (skew.mismatch_share for result in results.values() for skew in result.features.values())
    return int(max(shares, default=0) > args.max_mismatch)


def _parse_share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, not {text!r}")


def _iter_log_records(path: Path | None, settings: Settings) -> Iterator[FeatureLog]:
    """Yield the distinct records in the file `path`, or in the topic if that is None."""
    from curbcast.client import Client
    from curbcast.client.predictions import DEFAULT_DEDUPLICATION_CAPACITY, RecordDeduplicator

    if path is None:
        with Client(settings) as client, client.predictions(FeatureLog, from_beginning=True, follow=False) as records:
            yield from records
        return
    deduplicator = RecordDeduplicator(DEFAULT_DEDUPLICATION_CAPACITY)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            try:
                record = msgspec.json.decode(line, type=FeatureLog) if line.strip() else None
            except msgspec.DecodeError as error:
                raise CurbcastError(f"{path}, line {line_number}: not a {FEATURE_LOG_TOPIC} record: {error}") from None
            if record and deduplicator.add_if_new(record):
                yield record


def _print_result(task_name: str, result: TaskSkew) -> None:
    from curbcast.terminal.tables import print_table

    summary = f"{task_name}: {result.compared_count:,} predictions compared on {len(result.features)} features"
    if result.compared_count:
        summary += f"; {result.mismatch_count:,} differ" if result.mismatch_count else "; no mismatch"
    print(f"{summary}.")
    rows = []
    for name, skew in sorted(result.features.items(), key=lambda item: -item[1].mismatch_share):
        if skew.example:
            prediction_id, served, recomputed = skew.example
            example = f"{prediction_id}: {_format_value(served)}, recomputed {_format_value(recomputed)}"
            mean_difference = f"{skew.mean_difference:.3g}" if skew.numeric_mismatch_count else "-"
            cells = [name, f"{skew.mismatch_count:,}", f"{skew.mismatch_share:.2%}", mean_difference, example]
            rows.append(list(map(escape_control_characters, cells)))
    if rows:
        print_table(["feature", "mismatches", "share", "mean difference", "example"], rows)
    if uncompared_count := result.logged_count - result.compared_count:
        print(f"  The history does not reproduce {uncompared_count:,} of the {result.logged_count:,} logged ids.")
    if result.unknown_features:
        names = escape_control_characters(", ".join(result.unknown_features))
        print(f"  Not compared, since the settings do not declare them: {names}.")


def _format_value(value: float | str | None) -> str:
    return "missing" if value is None else f"{value:.6g}" if isinstance(value, float) else value
