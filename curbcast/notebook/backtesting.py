"""`backtest` and its result."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import polars as pl

from curbcast.models.registry import get_task_spec
from curbcast.models.task import get_enabled_task_names
from curbcast.notebook.arguments import Time, convert_time, open_history
from curbcast.offline.backtest import BacktestReport, load_backtest_models, run_backtest
from curbcast.offline.history import History
from curbcast.offline.progress import print_rejected_counts
from curbcast.offline.report import render_report
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings, format_option_name

_METRIC_SCHEMA = {"model": pl.String, "table": pl.String, "row": pl.String, "metric": pl.String, "value": pl.Float64}


@dataclass(frozen=True, repr=False)
class BacktestResult:
    """`predictions` has a frame of records for each model. `report` is the content of `report.json`."""

    predictions: dict[str, pl.DataFrame]
    report: BacktestReport

    @property
    def metrics(self) -> pl.DataFrame:
        """Every cell of the report's tables."""
        cells = [
            (name, title, row_name, metric, None if value is None else float(value))
            for name, task_result in self.report.tasks.items()
            for title, table in task_result.review.tables.items()
            for row_name, row in table.items()
            for metric, value in row.items()
        ]
        return pl.DataFrame(cells, _METRIC_SCHEMA, orient="row")


def backtest(
    *,
    start: Time | None = None,
    until: Time | None = None,
    use: str | Iterable[str] = (),
    out: str | Path | None = None,
    returns_predictions: bool = True,
    settings: Settings | None = None,
    **arguments: Any,
) -> BacktestResult:
    """Run the worker's engine on the tables in `arguments` before `until`, and evaluate it from `start` on.

    An item "model@version" of `use` replaces the active version. With `out`, the records and the report are also
    written to that directory. Raises `CurbcastError` for a problem that the caller can fix.
    """
    with open_history(settings, arguments) as history:
        settings = history.settings
        start_ms = convert_time(start, settings) or 0
        batches = history.iter_batches(convert_time(until, settings))
        models = load_backtest_models(settings, _select_tasks(history), [use] if isinstance(use, str) else list(use))
        if out:
            Path(out).mkdir(parents=True, exist_ok=True)
        # Files are staged, so that a failed run leaves an earlier run's output intact.
        with TemporaryDirectory(prefix=".unfinished-", dir=out) as staging_name:
            staging_directory = Path(staging_name)
            report = run_backtest(batches, settings, models, start_ms, staging_directory)
            print_rejected_counts(Counter(report.refused))
            if not report.events:
                raise CurbcastError("the tables contain no events")
            if start_ms >= report.end:
                raise CurbcastError(f"--from {start} is after the last event")
            predictions = {name: _read_records(staging_directory, name) for name in models if returns_predictions}
            if out:
                _publish_files(report, staging_directory, Path(out))
    return BacktestResult(predictions, report)


def _select_tasks(history: History) -> list[str]:
    settings = history.settings
    specs = [get_task_spec(name) for name in get_enabled_task_names(settings)]
    task_names = [spec.name for spec in specs if history.has_any_table(spec.get_required_tables(settings))]
    if not task_names:
        tables = dict.fromkeys(
            format_option_name(table) for spec in specs for table in spec.get_required_tables(settings)
        )
        raise CurbcastError(f"there is nothing to predict without {' or '.join(tables)}")
    return task_names


def _read_records(directory: Path, task_name: str) -> pl.DataFrame:
    spec = get_task_spec(task_name)
    path = directory / f"{spec.topic}.jsonl"
    if not path.stat().st_size:
        return pl.DataFrame(schema=list(spec.record_type.__struct_fields__))
    with path.open("rb") as file:
        return pl.read_ndjson(file, infer_schema_length=None)


def _publish_files(report: BacktestReport, staging_directory: Path, output_directory: Path) -> None:
    report_json = msgspec.json.encode(report, enc_hook=lambda value: value.item())
    (staging_directory / "report.json").write_bytes(msgspec.json.format(report_json))
    (staging_directory / "report.html").write_text(render_report(report), "utf-8")
    for path in staging_directory.iterdir():
        path.replace(output_directory / path.name)
