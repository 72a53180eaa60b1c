"""Each option's declaration agrees with its typed keyword, command-line option and stored key."""

from dataclasses import fields
from typing import Literal, get_args, get_origin

import pytest
from click.testing import CliRunner

from fastseg.cli import main
from fastseg.settings.builder import make_settings
from fastseg.settings.keywords import CohortOptions
from fastseg.settings.model import OPTIONS_BY_KEYWORD, LesionRules, Settings
from fastseg.storage.schema import settings_to_json

CHOICE_OPTIONS = [option for option in OPTIONS_BY_KEYWORD.values() if option.value_type.choices]


def test_typed_keywords_equal_declared_options():
    assert CohortOptions.__annotations__.keys() == {
        *OPTIONS_BY_KEYWORD,
        *("workers", "memory", "client", "images", "skip_missing", "split_frames"),
    }


@pytest.mark.parametrize("option", CHOICE_OPTIONS, ids=lambda option: option.keyword)
def test_typed_choices_equal_declared_choices(option):
    literal, _ = get_args(CohortOptions.__annotations__[option.keyword])
    assert get_origin(literal) is Literal
    assert get_args(literal) == option.value_type.choices


def test_every_field_is_stored():
    record = settings_to_json(Settings())
    assert len(record) == len(fields(Settings))
    assert len(record["lesions"]) == len(fields(LesionRules))


@pytest.mark.parametrize("command", ["score", "check"])
def test_help_lists_each_option_in_its_group(command):
    sections = CliRunner().invoke(main, [command, "--help"]).output.split("\n\n")
    sections_by_heading = {section.partition(":")[0]: section for section in sections}
    for option in OPTIONS_BY_KEYWORD.values():
        assert f"\n  {option.flag} " in sections_by_heading[option.help_group]
    assert not any("--infinite-distance" in section for section in sections)


@pytest.mark.parametrize(
    ("options", "toml"),
    [
        ({"threshold": "0.25"}, "threshold = 0.25"),
        ({"channels": "Exclusive"}, 'channels = "Exclusive"'),
        ({"background": "none"}, 'background = "none"'),
        ({"spacing": "1x2x3"}, "spacing = [1, 2, 3]"),
        ({"ignore_geometry": True}, "ignore_geometry = true"),
        ({"min_lesion_volume": "5"}, "[lesions]\nmin_volume = 5"),
        ({"connectivity": "6"}, "[lesions]\nconnectivity = 6"),
    ],
)
def test_keyword_equals_protocol_key_and_marks_override(tmp_path, options, toml):
    path = tmp_path / "custom.toml"
    path.write_text(toml)
    from_protocol = make_settings(protocol=path, **options)
    assert from_protocol == make_settings(protocol=path)
    assert vars(from_protocol) == vars(make_settings(**options)) | {"protocol": "custom"}
    assert make_settings(protocol="kits23", **options).protocol == "kits23 (modified)"


@pytest.mark.parametrize(
    "options",
    [{"background": 0}, {"prediction_labels": "3=4"}, {"labels": "tumor,mass,kidney_and_mass"}],
)
def test_equivalent_options_do_not_mark_protocol_modified(options):
    assert make_settings(protocol="kits23", **options).protocol == "kits23"
