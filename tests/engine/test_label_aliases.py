"""`label_aliases`, and the candidates that are suggested for names without a match."""

import numpy as np
import pytest

import fastseg
from fastseg.errors import FastsegError
from fastseg.settings.aliases import parse_aliases

MASKS = np.eye(3, dtype=np.uint8)[:, None].repeat(2, axis=1)
CLINIC = dict(zip(["Parotid_L", "Parotid_R", "SpinalCord"], MASKS, strict=True))
VENDOR = dict(zip(["Lt Parotid", "Rt Parotid", "Cord"], MASKS, strict=True))
ALIASES = {"Parotid_L": ["Lt Parotid"], "Parotid_R": "rt_parotid", "SpinalCord": ("Cord", "Myelon")}


@pytest.mark.parametrize(
    "text",
    [
        "name,alias\nLung_L,Left lung\nSpinalCord,Cord\nSpinalCord,Myelon\n",
        "alias,name\nLeft lung,Lung_L\nCord,SpinalCord\nMyelon,SpinalCord\n",
        '\ufeffTitle\r\n\r\nName;Aliases;RGB\r\nLung_L;Left lung;0\r\nSpinalCord;"Cord; Myelon";',
        "name,alias,\nLung_L,Left lung,\nSpinalCord,Myelon,Cord\n",
        "name,alias 1,alias 2\nLung_L,Left lung\nSpinalCord,Myelon,Cord\n",
        "structure\tA\tB\tNotes\nLung_L\tLeft lung\t\tnew\nSpinalCord\tCord\tMyelon\n",
        "Lung_L,Left lung\nSpinalCord,Cord,Myelon\n",
    ],
)
def test_table_layouts_give_the_same_groups(tmp_path, text):
    (path := tmp_path / "names.csv").write_bytes(text.encode())
    assert parse_aliases(path) == (("Lung_L", "Left lung"), ("SpinalCord", "Cord", "Myelon"))


def test_comma_separates_aliases_only_under_a_plural_heading(tmp_path):
    (path := tmp_path / "names.csv").write_text('name,alias\nLung_L,"Lung, left"\n')
    assert parse_aliases(path) == (("Lung_L", "Lung, left"),)
    path.write_text('name,aliases\nSpinalCord,"Cord, Myelon"\n')
    assert parse_aliases(path) == (("SpinalCord", "Cord", "Myelon"),)


def test_alias_of_two_structures_is_refused():
    with pytest.raises(FastsegError, match="'parotid' for both 'Parotid_L' and 'Parotid_R'"):
        parse_aliases({"Parotid_L": "Parotid", "Parotid_R": "parotid"})


def test_aliases_apply_to_both_sides():
    for sides in (CLINIC, VENDOR), (VENDOR, CLINIC):
        scores = fastseg.dice(*sides, label_aliases=ALIASES, average=None)
        assert scores.to_dict() == dict.fromkeys(CLINIC, 1)


def test_labels_may_list_an_alias():
    scores = fastseg.dice(CLINIC, VENDOR, labels="myelon", label_aliases=ALIASES, average=None)
    assert scores.to_dict() == {"myelon": 1}


def test_two_structures_with_one_name_are_a_problem():
    with pytest.warns(UserWarning, match="Cord and Myelon count as one name"):
        fastseg.dice(CLINIC, VENDOR | {"Myelon": MASKS[0]}, label_aliases=ALIASES)


def test_unmatched_names_show_their_nearest_candidates_of_the_same_side(caplog):
    with pytest.warns(UserWarning, match="label_aliases=") as caught:
        fastseg.dice(CLINIC, VENDOR)
    assert "Parotid_L (nearest: Lt Parotid), Parotid_R (nearest: Rt Parotid)" in str(
        caught[0].message
    )
    assert "Cord (nearest: SpinalCord)" in str(caught[0].message)
    fastseg.dice(CLINIC, VENDOR, labels="Parotid_R")
    assert "only the reference has Parotid_R (nearest: Rt Parotid)" in caplog.text


def test_a_list_of_aliases_does_not_set_the_delimiter_without_a_header(tmp_path):
    (tmp_path / "aliases.csv").write_text("Cord,Myelon;SC;Spine\nLung,Pulmo\n")
    expected = (("Cord", "Myelon", "SC", "Spine"), ("Lung", "Pulmo"))
    assert parse_aliases(tmp_path / "aliases.csv") == expected
