"""Writes small cohorts in several layouts, and extracts their scores."""

import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
from click.testing import CliRunner
from PIL import Image

import fastseg
from fastseg.cli import main

METRICS = ["dice", "hd95"]


def make_labels(seed, shape=(12, 9, 10)):
    labels = np.zeros(shape, np.uint8)
    labels[1:-1, 2:-2, 2:-2] = np.random.default_rng(seed).integers(
        0, 3, labels[1:-1, 2:-2, 2:-2].shape
    )
    return labels


def save_nifti(path, labels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(labels, np.eye(4)), path)


def save_slices(template, labels, numbers=None):
    for number, plane in zip(numbers or range(len(labels)), labels, strict=True):
        Path(template.format(number)).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(plane).save(template.format(number))


def save_cohort(directory, seed, cases="abc"):
    for case in cases:
        save_nifti(f"{directory}/{case}.nii.gz", make_labels(seed + ord(case)))


def save_zip(path, directory, prefix=""):
    Path(path).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in Path(directory).rglob("*"):
            archive.write(file, prefix + str(file.relative_to(directory)))


def run_command(*arguments):
    return CliRunner().invoke(main, list(arguments), catch_exceptions=False)


def get_values(run, **selection):
    scores = run.scores
    for column, value in selection.items():
        scores = scores[scores[column] == value]
    return scores[["tp", "fp", "fn", *run.results.metrics]].to_numpy().tolist()


def score_arrays(reference, prediction, spacing=1):
    table = fastseg.score(reference, prediction, spacing, metrics=METRICS)
    return table[["tp", "fp", "fn", *METRICS]].to_numpy().tolist()


def assert_drawn(run):
    html = run.show_report(worst=1).html
    assert "No picture" not in html
    assert "data:image/png" in html
