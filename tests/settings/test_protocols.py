import json

import numpy as np
import pytest

import fastseg
from fastseg.errors import FastsegError
from fastseg.settings.builder import make_settings
from fastseg.settings.model import Label, LesionRules, Ranking, Settings
from fastseg.settings.protocols import list_builtin_protocols
from fastseg.storage.schema import settings_from_json, settings_to_json


def test_no_options_give_default_settings():
    assert make_settings() == Settings()


def test_text_and_python_values_give_equal_settings():
    parsed_from_text = make_settings(
        metrics="dice, hd95,dice", spacing="2,.5,.5", labels="1-3", ignore="3"
    )
    assert parsed_from_text == make_settings(
        metrics=["dice", "hd95"], spacing=np.array([2, 0.5, 0.5]), labels=[1, 2], ignore=3
    )
    assert make_settings(spacing=np.float32(1)).spacing == (1.0,)


@pytest.mark.parametrize("protocol", [None, *list_builtin_protocols()])
def test_settings_round_trip_through_json(protocol):
    settings = make_settings(protocol=protocol, spacing=[1, 2, 3], prediction_labels="1=99")
    record = settings_to_json(settings)
    assert json.loads(json.dumps(record)) == record
    assert settings_from_json(record) == settings


def test_kits23_protocol_has_official_parameters():
    settings = make_settings(protocol="KiTS23")
    assert settings.labels[2] == Label("tumor", "tumor", (2,), None, 1.1498198361434828)
    assert settings.ranking == Ranking("mean-then-rank", ("dice", "nsd"), ("tumor", "dice"))
    assert (settings.protocol, settings.absent) == ("kits23", "perfect")


@pytest.mark.parametrize(
    ("name", "steps", "volume"),
    [("gli", 3, 50), ("ssa", 3, 50), ("ped", 3, 50), ("men", 1, 50), ("met", 1, 2)],
)
def test_brats_protocols_have_official_parameters(name, steps, volume):
    settings = make_settings(protocol=f"brats2023-{name}")
    assert settings.lesions == LesionRules(26, "dilation", dilation=steps, min_volume=volume)
    assert {label.key: label.ids for label in settings.labels} == {
        "WT": (1, 2, 3),
        "TC": (1, 3),
        "ET": (3,),
    }
    assert settings.infinite_distance == 374


def test_overriding_scoring_options_marks_protocol_modified():
    assert make_settings(protocol="kits23", absent="blank").protocol == "kits23 (modified)"
    assert make_settings(protocol="kits23", metrics="dice,nsd,hd").protocol == "kits23"
    assert make_settings(protocol="kits23", metrics="dice").ranking is None
    assert make_settings(protocol="kits23", labels="Mass").labels[0].ids == (2, 3)


def get_prediction_ids(**options):
    settings = make_settings(**options)
    return {
        label.key: label.prediction_ids for label in settings.labels or settings.label_overrides
    }


def test_prediction_labels_map_ids_and_regions(tmp_path):
    assert get_prediction_ids(prediction_labels={1: 2, 2: 1}) == {1: (2,), 2: (1,)}
    assert get_prediction_ids(labels="a=1,b=2", prediction_labels="A=5+6") == {1: (5, 6), 2: None}
    assert get_prediction_ids(labels="WT=1+2+3,ET=3", prediction_labels="3=4") == {
        "WT": (1, 2, 4),
        "ET": (4,),
    }
    table = tmp_path / "prediction.json"
    table.write_text('{"2": "Left Kidney", "3": "lung"}')
    assert get_prediction_ids(labels="left_kidney=1,liver=2", prediction_labels=table) == {
        1: (2,),
        2: (),
    }


def test_tolerances_parse_from_text_mapping_and_csv(tmp_path):
    table = tmp_path / "mm.csv"
    table.write_text("Label;Tolerance\nLiver;1,5\n2;3\nlung;9")
    for tolerances in ("liver=1.5,2=3", {1: 1.5, "spleen": 3}, table):
        settings = make_settings(labels="liver=1,spleen=2", tolerances=tolerances)
        assert [label.tolerance for label in settings.labels] == [1.5, 3]
        assert settings.metrics[-1] == "nsd"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "dise"}, "dise"),
        ({"metrics": []}, "at least one"),
        ({"metrics": "nsd"}, "tolerance for each"),
        ({"labels": "1,2", "tolerances": "1=2"}, "none for 2"),
        ({"labels": "1", "tolerances": "1=2,lver=1"}, "lver"),
        ({"labels": "1", "tolerances": "1=-2"}, "not a distance"),
        ({"labels": "1", "tolerances": "1=2", "metrics": "nsd@2"}, "without @"),
        ({"labels": "1,2", "prediction_labels": "1=2"}, "label 2 are unknown"),
        ({"labels": "a=1", "prediction_labels": {1: "b"}}, "shares no name"),
        ({"convention": "mona"}, "monai"),
        ({"spacing": [1, 0, 1]}, "spacing"),
        ({"spacing": "nan"}, "spacing"),
        ({"spacing": "1mm"}, "spacing"),
        ({"threshold": 50}, "threshold"),
        ({"connectivity": 8}, "connectivity"),
        ({"resample": "linear"}, "nearest"),
        ({"channels": "regions"}, "channels"),
        ({"ignore_geometry": "no"}, "True or False"),
        ({"instances": True, "labels": "1"}, "takes no labels"),
        ({"protocol": "brats"}, "brats2023-gli"),
    ],
)
def test_invalid_options_raise_descriptive_errors(options, message):
    with pytest.raises(FastsegError, match=message):
        make_settings(**options)


def test_protocol_file_with_bom_and_crlf_parses(tmp_path):
    path = tmp_path / "custom.toml"
    path.write_bytes(
        b'\xef\xbb\xbfmetrics = ["nsd"]\r\nignore = 9\r\n[labels.liver]\r\n'
        b"ids = [1]\r\nprediction_ids = [5, 6]\r\ntolerance = 2\r\n"
    )
    liver = Label("liver", "liver", (1,), (5, 6), 2.0)
    assert make_settings(protocol=path) == Settings(
        ("nsd",), labels=(liver,), ignore=9, protocol="custom"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('metric = ["dice"]', "`metric`. Did you mean `metrics`"),
        ("[lesions]\nmin_volum = 2", "`lesions.min_volum`"),
        ("[labels]\na = {ids = [1], tolerence = 2}", "`labels.a.tolerence`"),
        ('metrics = "dice"', "`metrics` must be a list"),
        ("ignore = true", "`ignore` must be an integer"),
        ('[labels]\na = [1, "2"]', r"`labels.a\[1\]` must be an integer"),
        ('[labels]\na = 1\nabsent = "perfect"', "`labels.absent`"),
        ("[labels]\na = 1\nthreshold = 0.5", "`labels.threshold`"),
        ('absent = "zero"', "`absent` must be"),
        ("[lesions]\ndilation = 3", "matching"),
        ('[ranking]\nmetrics = ["mcc"]', "mcc"),
        ("metrics = [dice]", "line 1"),
        ("", "empty"),
        ('channels = "regions"', "`channels` must be"),
        ("level = 1", "Unknown key `level`"),
    ],
)
def test_invalid_protocol_errors_name_file_and_key(tmp_path, text, message):
    (tmp_path / "custom.toml").write_text(text)
    with pytest.raises(FastsegError, match=f"custom.toml: .*{message}"):
        make_settings(protocol=tmp_path / "custom.toml")


@pytest.mark.parametrize(
    ("options", "dice"),
    [
        ({"prediction_labels": "1=2,2=4"}, [1, 1]),
        ({"labels": "both=1+2", "prediction_labels": "1=2,2=4"}, [1]),
        ({"labels": "a=1,b=2", "prediction_labels": {4: "B", 2: "A"}}, [1, 1]),
        ({"labels": "a=1,b=2", "prediction_labels": {2: "A"}}, [1, 0]),
    ],
)
def test_prediction_labels_apply_to_scores(options, dice):
    reference = np.array([[0, 1, 1, 2, 2, 2]], np.uint8)
    scores = fastseg.score(reference, 2 * reference, metrics="dice", **options)
    assert scores["dice"].tolist() == dice


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,tolerance\n1,", "line 2 has no tolerance for '1'"),
        ("label,size\n1,2", "`tolerance`"),
    ],
)
def test_incomplete_tolerance_table_is_refused(tmp_path, text, message):
    (tmp_path / "mm.csv").write_text(text)
    with pytest.raises(FastsegError, match=message):
        make_settings(labels="1", tolerances=tmp_path / "mm.csv")
