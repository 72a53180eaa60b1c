"""Two labels whose names differ only in separators are never united in silence."""

import pytest

import fastseg
from fastseg.errors import InputError
from fastseg.storage.tables import write_results
from tests.helpers import make_cube

FIRST, SECOND = make_cube(3), make_cube(3, 9)


def test_an_input_with_both_spellings_is_refused_unless_neither_is_selected():
    masks = {"CTV_n": FIRST, "CTVn": SECOND, "cord": FIRST}
    with pytest.raises(InputError, match="CTV_n and CTVn differ only in separators"):
        fastseg.dice(masks, masks)
    assert fastseg.dice(masks, masks, labels=["cord"]) == 1


def test_a_run_of_version_1_keeps_both_labels(tmp_path):
    methods = {"a": {"0": {"x": FIRST, "y": FIRST}}, "b": {"0": {"x": SECOND, "y": SECOND}}}
    results = fastseg.score_cohort({"0": {"x": FIRST, "y": SECOND}}, methods).results
    results.scores["label"] = results.scores["label"].replace({"x": "CTV_n", "y": "CTVn"})
    results.record["format_version"] = 1
    write_results(results, tmp_path)
    run = fastseg.open_run(tmp_path)
    summary = run.summary(metrics="dice")
    assert summary["label"].tolist() == ["CTV_n", "CTVn (2)", "all"] * 2
    assert summary["mean"].tolist() == [1, 0, 0.5, 0, 1, 0.5]
    assert run.rank(metrics="dice")["rank"].tolist() == [1, 1]
