"""The public API as editors, type checkers and error messages present it."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import fastseg
from fastseg.cli import main
from fastseg.settings.boundary import translate_flags

MASK = np.array([[0, 1, 1, 1]], np.uint8)
TYPED_PROGRAM = """\
import fastseg
fastseg.score("a", "b", spacing=(1, 2), metrics=["dice"], labels={"a": [1]}, ignore=3, workers=2)
fastseg.dice("a", "b", labels=[1], channels="exclusive")
fastseg.score_cohort("a", ["b"], out="run", metrics="dice").summary(by="size")
fastseg.scoer("a", "b")  # rejected
fastseg.score("a", "b", metric="dice")  # rejected
fastseg.dice("a", "b", absent="zero")  # rejected
fastseg.open_run("run").rank(shceme="mean-then-rank")  # rejected
fastseg.soft.dice("a", "b", sqared=True)  # rejected
"""


def test_dir_lists_public_names_and_functions_can_be_pickled():
    assert {"score", "dice", "soft", "Run"} <= set(dir(fastseg))
    assert pickle.loads(pickle.dumps(fastseg.dice)) is fastseg.dice


def test_mypy_rejects_only_misspelled_names_and_invalid_choices(tmp_path):
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    # Without the libraries' types, mypy takes seconds rather than a minute.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(fastseg.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    error_lines = set(map(int, re.findall(r"^program.py:(\d+): error", process.stdout, re.M)))
    lines = enumerate(TYPED_PROGRAM.splitlines(), 1)
    assert error_lines == {number for number, line in lines if "rejected" in line}, process.stdout


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (fastseg.score, {"metric": "dice"}, r"^score\(\).*'metric'. Did you mean 'metrics'"),
        (fastseg.dice, {"metrics": "hd"}, r"^dice\(\).*'metrics'"),
        (fastseg.score_cohort, {"worker": 1}, r"^score_cohort\(\).*'workers'"),
        (fastseg.Run.compare, {"sed": 1}, r"^Run.compare\(\).*'seed'"),
    ],
)
def test_unknown_keyword_error_names_public_function(function, options, message):
    with pytest.raises(TypeError, match=message):
        function(MASK, MASK, **options)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give --channels exclusive, or", 'Give channels="exclusive", or'),
        ("give --threshold 0.5.", "give threshold=0.5."),
        ("Give --memory 3GB, or add --overwrite.", 'Give memory="3GB", or add overwrite=True.'),
        ("use --ignore-geometry if they match", "use ignore_geometry=True if they match"),
        ("--spacing must be positive", "spacing= must be positive"),
        ("without --labels --ignore 3", "without labels= ignore=3"),
        ("--qos is unknown", None),
        ("run fastseg convert --level 1", None),
        ("a/--labels b--labels --labels.json --labels/c --level-1", None),
    ],
)
def test_only_known_flags_are_translated(message, expected):
    assert translate_flags(message) == (expected or message)


def test_python_names_keyword_while_command_line_and_problems_name_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prediction_path = "a --threshold b.npy"
    np.save("reference.npy", MASK)
    np.save(prediction_path, MASK * 0.7)
    with pytest.raises(fastseg.InputError) as raised:
        fastseg.dice("reference.npy", prediction_path)
    assert "threshold=0.5" in raised.value.remedy
    assert raised.value.file.endswith(prediction_path)
    assert prediction_path in str(raised.value)
    arguments = ["score", "reference.npy", prediction_path, "--metrics", "dice"]
    assert "--threshold 0.5" in CliRunner().invoke(main, [*arguments, "--out", "run"]).stderr
    assert "--threshold 0.5" in Path("run/problems.csv").read_text()
    assert "--threshold must" in CliRunner().invoke(main, [*arguments, "--threshold", "9"]).stderr
    with pytest.raises(fastseg.FastsegError, match=r"^threshold= must"):
        fastseg.dice(MASK, MASK, threshold=9)


@pytest.mark.parametrize("function", [fastseg.dice, fastseg.score, fastseg.confusion_matrix])
def test_warning_names_keyword_and_points_at_caller(function):
    with pytest.warns(UserWarning, match="prediction_labels=") as records:
        function(MASK, MASK * 255, spacing=1)
    assert records[0].filename == __file__
