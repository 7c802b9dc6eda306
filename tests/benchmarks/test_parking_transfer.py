from benchmarks.parking_transfer import main
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.tables import write_tables


def test_transferred_score_comes_from_the_other_citys_model(tmp_path, capsys):
    for seed, name in enumerate(("first", "second")):
        write_tables(Scenario(seed=seed, days=2, couriers=20, ping_s=30, rides_per_day=0), tmp_path / name)

    def run_benchmark(*city_names):
        main([*(str(tmp_path / name) for name in city_names), "--variants", "nearby", "--seeds=1"])
        *_, local_bnr, transferred_bnr = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
        return float(local_bnr), float(transferred_bnr)

    local_bnr, transferred_bnr = run_benchmark("first", "second")
    assert local_bnr != transferred_bnr
    assert run_benchmark("second", "second") == (local_bnr, local_bnr)
