from examples.pathfinder.__main__ import main


def test_dots_and_dashes_are_learned_from_the_label(tmp_path):
    results = main(["--side", "3", "--pictures", "1000", "--seeds", "1", "--out", str(tmp_path)])
    assert results.mean("log_distribution", "label %") > 80
    assert results.mean("log_distribution", "dashes %") > 85
