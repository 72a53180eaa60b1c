"""Average precision of a method that detects nothing, and of classes given as array scalars."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from fastseg import boxes
from fastseg.cli.ap import command

MASK = np.array([[1, 1, 0, 2]], np.uint8)


def get_map(*arguments):
    result = CliRunner().invoke(command, [*arguments, "--format", "csv"], catch_exceptions=False)
    return pd.read_csv(io.StringIO(result.stdout)).set_index("method")["map"].to_dict()


def test_empty_volumes_need_no_confidences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, mask in {"gt": MASK, "ours": MASK, "empty": 0 * MASK}.items():
        (tmp_path / name).mkdir()
        np.save(f"{name}/a.npy", mask)
    (tmp_path / "c.csv").write_text("method,case,id,confidence\nours,a,1,0.9\nours,a,2,0.8\n")
    assert get_map("gt", "ours", "empty", "--confidences", "c.csv") == {"ours": 1, "empty": 0}


@pytest.mark.parametrize("delimiter", [",", ";", ", "])
def test_header_only_table_has_zero_precision(tmp_path, monkeypatch, delimiter):
    monkeypatch.chdir(tmp_path)
    header = "case,x_min,y_min,x_max,y_max,confidence\n"
    for name in ("gt", "ours"):
        (tmp_path / f"{name}.csv").write_text(header + "a,0,0,2,2,1\n")
    (tmp_path / "empty.csv").write_text(header.replace(",", delimiter))
    assert get_map("gt.csv", "ours.csv", "empty.csv") == {"ours": 1, "empty": 0}


def test_classes_and_ids_match_by_value():
    torch = pytest.importorskip("torch")
    ids = torch.tensor([1, 2])
    classes = [dict(zip(ids, torch.tensor([5, 6]), strict=True)) for _ in range(2)]
    confidences = dict(zip(ids, torch.tensor([0.9, 0.8]), strict=True))
    assert boxes.mask_average_precision(
        MASK,
        MASK,
        confidences,
        reference_classes=classes[0],
        prediction_classes=classes[1],
        average=None,
    ) == {5: 1, 6: 1}
