"""Words a task's `Verdict`, for the report and the terminal."""

from typing import Literal

from curbcast.models.evaluation.report import Comparison, Verdict
from curbcast.terminal.tables import format_number

type Conclusion = Literal["better", "worse", "inconclusive"]


def get_conclusion(verdict: Verdict) -> Conclusion:
    """Return how the model compares with its best baseline, at 95% confidence."""
    if verdict.margin is None or abs(verdict.overall.gain) <= verdict.margin:
        return "inconclusive"
    return "better" if verdict.overall.gain > 0 else "worse"


def format_verdict(verdict: Verdict) -> list[str]:
    """Return the sentences of `verdict`: the comparison, its uncertainty, and the weakest group if there is one."""
    overall = verdict.overall
    sentences = [f"{_format_comparison(verdict, overall, f'the best baseline ({verdict.baseline_name})')}."]
    if verdict.margin is None:
        sentences.append(f"With n = {overall.n:,}, there are too few rows to estimate the uncertainty.")
    else:
        low = _format_gain(verdict, overall, overall.gain - verdict.margin)
        high = _format_gain(verdict, overall, overall.gain + verdict.margin)
        sentences.append(f"95% confidence interval: from {low} to {high} (n = {overall.n:,}).")
    if weakest := verdict.weakest:
        comparison = _format_comparison(verdict, weakest, "that baseline")
        sentences.append(f"Weakest {verdict.weakest_group} (n = {weakest.n:,}): {comparison}.")
    return sentences


def _format_comparison(verdict: Verdict, comparison: Comparison, baseline_description: str) -> str:
    model_score = f"{format_number(comparison.model)} {verdict.unit}".rstrip()
    scores = f"{verdict.measure} {model_score} against {format_number(comparison.baseline)}"
    return f"{_format_gain(verdict, comparison, comparison.gain)} than {baseline_description}, with {scores}"


def _format_gain(verdict: Verdict, comparison: Comparison, gain: float) -> str:
    """An error's `gain` is relative to the baseline's. A reward can be 0 or negative, so its gain is absolute."""
    is_relative = not verdict.higher_is_better and comparison.baseline > 0
    size = f"{abs(gain) / comparison.baseline:.1%}" if is_relative else format_number(abs(gain))
    return f"{size} {'better' if gain >= 0 else 'worse'}"
