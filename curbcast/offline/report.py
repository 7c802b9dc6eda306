"""Renders a backtest report as one self-contained HTML page, with no script."""

from datetime import datetime
from html import escape
from zoneinfo import ZoneInfo

from curbcast.models.evaluation.report import MetricsTable
from curbcast.offline.backtest import BacktestReport, TaskResult
from curbcast.offline.measures import MEASURE_DESCRIPTIONS
from curbcast.offline.plots import render_plot
from curbcast.offline.verdict_text import format_verdict, get_conclusion
from curbcast.schemas.predictions import FALLBACK
from curbcast.terminal.tables import format_number

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6575; --line: #dde1e8; --page: #fff; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa4b5; --line: #343b48; --page: #151922; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 1120px;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h2 { margin: 2.5rem 0 .3rem; padding-top: 1rem; border-top: 2px solid var(--line); }
p { color: var(--soft); margin: .3rem 0; }
.table { overflow-x: auto; margin: 1.2rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
caption, figcaption { font-weight: 600; text-align: left; }
th, td { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid var(--line); }
th { font-weight: 400; color: var(--soft); }
th:first-child { text-align: left; padding-left: 0; }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(460px, 100%), 1fr)); gap: 1.5rem 2.5rem; }
figure { margin: 0; }
svg { width: 100%; font-size: 12px; }
svg text { fill: var(--soft); }
.verdict { margin: .8rem 0; padding: .5rem 1rem; border: 1px solid var(--line); border-left: 6px solid var(--soft); }
.verdict.better { border-left-color: #009e73; }
.verdict.worse { border-left-color: #d55e00; }
.verdict h3 { margin: 0; }
.verdict a, .verdict h3 + p { color: var(--ink); }
.measures { margin: -.6rem 0 1.6rem; padding: 0; list-style: none; font-size: 13px; color: var(--soft); }
.verdict .measures { margin: 0; }
.key { margin-right: 1rem; font-size: 13px; color: var(--soft); display: inline-block; }
"""


def render_report(report: BacktestReport) -> str:
    """Return `report` as an HTML document. All text from the data is escaped."""
    timezone = ZoneInfo(report.timezone)
    start = _format_time(report.start, timezone)
    end = _format_time(report.end, timezone)
    notes = [f"Predictions from {start} to {end}, {report.timezone}. The engine read {report.events:,} events."]
    notes += [f"{count:,} events were rejected: {reason}" for reason, count in report.refused.items()]
    verdicts = "".join(_render_verdict(name, result) for name, result in report.tasks.items())
    sections = "".join(_render_section(name, result) for name, result in report.tasks.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>curbcast backtest</title><style>{_STYLE}</style><h1>Backtest</h1>{_render_paragraphs(notes)}"
        f"{verdicts}{sections}</html>\n"
    )


def format_prediction_counts(result: TaskResult) -> str:
    """Return how many predictions each model made in `result`, or "none"."""
    return ", ".join(f"{count:,} predictions by {model}" for model, count in result.predictions.items()) or "none"


def format_table_cells(table: MetricsTable) -> tuple[list[str], list[list[str]]]:
    """Return the header cells and the body rows of `table`. Each row starts with its name."""
    metric_names = list(dict.fromkeys(metric_name for row in table.values() for metric_name in row))
    rows = [
        [row_name, *(format_number(row.get(metric_name)) for metric_name in metric_names)]
        for row_name, row in table.items()
    ]
    return ["", *metric_names], rows


def _format_time(timestamp_ms: int, timezone: ZoneInfo) -> str:
    return f"{datetime.fromtimestamp(timestamp_ms / 1000, timezone):%Y-%m-%d %H:%M}"


def _render_verdict(task_name: str, result: TaskResult) -> str:
    verdict = result.review.verdict
    conclusion = get_conclusion(verdict) if verdict else "no verdict"
    sentences = format_verdict(verdict) if verdict else ["No prediction could be compared with a baseline."]
    if list(result.predictions) == [FALLBACK]:
        sentences.append("These are the fallback's figures: no trained model answered.")
    heading = f'<h3><a href="#{escape(task_name)}">{escape(task_name)}</a>: {conclusion}</h3>'
    measures = _render_measures([verdict.measure] if verdict else [])
    return f'<div class="verdict {conclusion}">{heading}{_render_paragraphs(sentences)}{measures}</div>'


def _render_measures(names: list[str]) -> str:
    items = "".join(
        f"<li><b>{escape(name)}</b>: {escape(MEASURE_DESCRIPTIONS[name])}</li>"
        for name in names
        if name in MEASURE_DESCRIPTIONS
    )
    return f'<ul class="measures">{items}</ul>' if items else ""


def _render_section(task_name: str, result: TaskResult) -> str:
    summary = f"{format_prediction_counts(result)}." if result.predictions else "No predictions."
    notes = _render_paragraphs([summary, *result.review.notes])
    tables = ""
    explained_names: set[str] = set()
    for title, table in result.review.tables.items():
        new_names = [name for name in format_table_cells(table)[0] if name not in explained_names]
        explained_names.update(new_names)
        tables += _render_table(title, table) + _render_measures(new_names)
    plots = "".join(map(render_plot, result.review.plots))
    heading = f'<h2 id="{escape(task_name)}">{escape(task_name)}</h2>'
    return f'<section>{heading}{notes}{tables}<div class="plots">{plots}</div></section>'


def _render_table(title: str, table: MetricsTable) -> str:
    header_cells, rows = format_table_cells(table)
    header = "".join(f'<th scope="col">{escape(cell)}</th>' for cell in header_cells)
    body = "".join(_render_row(row_name, cells) for row_name, *cells in rows)
    return f'<div class="table"><table><caption>{escape(title)}</caption><tr>{header}</tr>{body}</table></div>'


def _render_row(row_name: str, cells: list[str]) -> str:
    data_cells = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
    return f'<tr><th scope="row">{escape(row_name)}</th>{data_cells}</tr>'


def _render_paragraphs(texts: list[str]) -> str:
    return "".join(f"<p>{escape(text)}</p>" for text in texts)
