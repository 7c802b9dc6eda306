from benchmarks.inputs import main


def test_inputs_benchmark_measures_every_encoding_and_file_format(capsys):
    main(["--pings", "300"])
    lines = capsys.readouterr().out.splitlines()
    assert [sum(label in line for line in lines) for label in (" decode ", " read ", "publish")] == [8, 4, 1]
