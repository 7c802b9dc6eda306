"""`curbcast backtest`: runs the worker's engine on history tables, and writes a report."""

import argparse
from itertools import islice
from pathlib import Path

from curbcast.commands._table_options import add_table_options, get_table_arguments
from curbcast.schemas.settings import Settings

EXAMPLE = "curbcast backtest --orders orders.parquet --from 2026-03-01 --models trained --out backtest"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", required=True, help="the directory for the predictions and the report")
    parser.add_argument("--from", dest="start", metavar="TIME", help="earlier rows only warm up the state")
    parser.add_argument("--until", metavar="TIME", help="ignore data from this time on")
    parser.add_argument(
        "--use",
        metavar="MODEL@VERSION",
        action="append",
        default=[],
        help="evaluate this version instead of the active one, such as trip-eta@v3 or trip-eta@fallback; repeatable",
    )
    add_table_options(parser)


def run(args: argparse.Namespace, settings: Settings) -> None:
    from curbcast.notebook import backtest
    from curbcast.offline.report import format_prediction_counts, format_table_cells
    from curbcast.offline.verdict_text import format_verdict
    from curbcast.terminal.tables import print_table

    output_directory = Path(args.out)
    result = backtest(
        start=args.start,
        until=args.until,
        use=args.use,
        out=output_directory,
        returns_predictions=False,
        settings=settings,
        **get_table_arguments(args),
    ).report
    for name, task_result in result.tasks.items():
        print(f"{name}: {format_prediction_counts(task_result)}")
        if verdict := task_result.review.verdict:
            print(*(f"  {sentence}" for sentence in format_verdict(verdict)), sep="\n")
        # The first table is the summary; the others are only in the report.
        for title, table in islice(task_result.review.tables.items(), 1):
            (_, *metric_headers), rows = format_table_cells(table)
            print_table([title, *metric_headers], rows)
        for note in task_result.review.notes:
            print(f"  {note}")
        print()
    print(f"The report is {output_directory / 'report.html'}.")
