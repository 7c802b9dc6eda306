"""Progress and rejection messages of long-running commands, on stderr."""

import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TimeRemainingColumn

from curbcast.schemas.errors import escape_control_characters

_ERASE_LINE = "\r\x1b[K"
_MAX_PRINTED_REASONS = 5


@contextmanager
def open_status_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that rewrites one terminal line, and clear that line on exit."""
    try:
        yield _write_status_line
    finally:
        _write_status_line("")


def create_progress_bar() -> Progress:
    """Return a transient progress bar on stderr, disabled unless that is a terminal."""
    return Progress(
        BarColumn(),
        "{task.completed:,.0f} {task.description}",
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not sys.stderr.isatty(),
    )


def print_rejected_counts(counts_by_reason: Counter[str]) -> None:
    """Print the most common reasons in `counts_by_reason`, and the total if there are more."""
    for reason, count in counts_by_reason.most_common(_MAX_PRINTED_REASONS):
        print(f"{count:,} events were rejected: {escape_control_characters(reason)}", file=sys.stderr)
    if len(counts_by_reason) > _MAX_PRINTED_REASONS:
        print(f"{counts_by_reason.total():,} events were rejected in total", file=sys.stderr)


def _write_status_line(text: str) -> None:
    if sys.stderr.isatty():
        max_length = shutil.get_terminal_size().columns - 1
        print(_ERASE_LINE + text[:max_length], end="", file=sys.stderr, flush=True)
