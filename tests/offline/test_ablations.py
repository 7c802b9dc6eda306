from benchmarks.ablations import main
from curbcast.schemas.settings import HOUR
from tests.offline.conftest import TRAINING_CUTOFF_MS


def test_ablation_prints_mean_and_deviation_over_seeds(table_paths, capsys):
    until_ms = TRAINING_CUTOFF_MS - 26 * HOUR
    main(
        [
            "trip-eta",
            f"--trips={table_paths['trips']}",
            f"--until={until_ms}",
            "--variants=deepreta-published",
            "--seeds=2",
        ]
    )
    last_row = capsys.readouterr().out.splitlines()[-1]
    variant, _, mean, deviation, *_ = last_row.strip("| ").split(" | ")
    assert variant == "deepreta-published"
    assert 0 < float(deviation) < float(mean)
