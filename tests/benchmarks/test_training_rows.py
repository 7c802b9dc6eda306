import polars as pl
import pytest

from benchmarks import training_rows
from curbcast.schemas.definitions import load_feature_definitions
from curbcast.schemas.settings import Settings


def test_curbcast_and_duckdb_agree_over_more_than_the_max_window():
    timings = training_rows.measure_cases(["curbcast", "duckdb"], order_count=1000, courier_count=30)
    assert list(timings) == ["curbcast", "duckdb"]
    assert training_rows.format_timings(timings).splitlines()[2].endswith("| 1.00 | 1.00 |")


def test_a_different_value_or_a_missing_order_fails_the_comparison(tmp_path):
    views = load_feature_definitions(Settings(features=str(training_rows.TEN_VIEWS_PATH))).views[:1]
    expected = training_rows.query_view_values(views, training_rows.write_history(tmp_path, 20, courier_count=30))
    with pytest.raises(AssertionError, match=r"store_orders\.count_1h"):
        training_rows.assert_rows_agree(views, expected.with_columns(pl.col("store_orders.count_1h") + 1), expected)
    with pytest.raises(AssertionError, match="19 orders"):
        training_rows.assert_rows_agree(views, expected.head(19), expected)
