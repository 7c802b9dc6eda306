"""All five models give the recorded outputs on a simulated city, so a refactoring can show that it changed nothing."""

import math

import pytest

from tests.golden.outputs import CASES, read_expected, simulate_city

RELATIVE_TOLERANCE = 1e-4
# Another CPU can round a published value the other way: durations have one decimal, other values three.
ROUNDED_DURATIONS = {"eta_s", "low_s", "high_s"}
DURATION_TOLERANCE_S = 0.11
ABSOLUTE_TOLERANCE = 0.0011


def find_differences(actual, expected, path=()):
    """Yields (path, actual, expected) for each value that differs by more than the tolerance."""
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        for key in expected:
            yield from find_differences(actual[key], expected[key], (*path, key))
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(*pair, (*path, index))
    elif isinstance(actual, float) and isinstance(expected, float):
        tolerance = DURATION_TOLERANCE_S if path[-1] in ROUNDED_DURATIONS else ABSOLUTE_TOLERANCE
        if not math.isclose(actual, expected, rel_tol=RELATIVE_TOLERANCE, abs_tol=tolerance):
            yield path, actual, expected
    elif actual != expected:
        yield path, str(actual)[:300], str(expected)[:300]


@pytest.fixture(scope="module")
def table_options(tmp_path_factory):
    return simulate_city(tmp_path_factory.mktemp("city"))


@pytest.mark.parametrize("case", CASES)
def test_outputs_equal_golden_outputs(case, table_options, tmp_path):
    expected = read_expected(case)
    assert all(expected.values())
    differences = list(find_differences(CASES[case](table_options, tmp_path), expected))
    assert not differences, f"{len(differences)} values differ, the first being {differences[:5]}"


@pytest.mark.parametrize(
    ("actual", "is_different"),
    [
        ([{"id": "a", "ts": 1772521200000, "eta_s": 300.1}], False),
        ([{"id": "a", "ts": 1772521200000, "eta_s": 300.3}], True),
        ([{"id": "a", "ts": 1772521200001, "eta_s": 300.0}], True),
        ([{"id": "b", "ts": 1772521200000, "eta_s": 300.0}], True),
        ([{"id": "a", "ts": 1772521200000}], True),
        ([], True),
    ],
)
def test_comparison_tolerates_only_rounding(actual, is_different):
    expected = [{"id": "a", "ts": 1772521200000, "eta_s": 300.0}]
    assert any(find_differences(actual, expected)) == is_different
