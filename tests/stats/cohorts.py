"""Small cohorts that are scored from files."""

import numpy as np

import fastseg
from tests.helpers import save_nifti


def score_arrays(directory, references, methods, **options):
    """Score lists of arrays. None omits a case, and a mapping has one file per structure."""
    for name, cases in {"gt": references, **methods}.items():
        (directory / name).mkdir(parents=True)
        for index, case in enumerate(cases):
            if isinstance(case, dict):
                for label, mask in case.items():
                    save_nifti(directory / name / f"c{index}" / f"{label}.nii", mask)
            elif case is not None:
                save_nifti(directory / name / f"c{index}.nii", case)
    template = "{case}/{label}.nii" if isinstance(references[0], dict) else "{case}.nii"
    predictions = {name: directory / name / template for name in methods}
    options = {"metrics": "dice", "workers": 1} | options
    return fastseg.score_cohort(directory / "gt" / template, predictions, **options)


def make_mask(*labels, size=4):
    mask = np.zeros((8, 4, 4), int)
    for index, label in enumerate(labels):
        mask[2 * index, :size] = label
    return mask


def get_means(run, metric="dice", label="all", **options):
    summary = run.summary(metrics=metric, **options)
    return summary[summary.label == label].set_index("method")["mean"].to_dict()


def make_random_cohort(rng, case_count=7):
    """References of unequal size that each lack some of 3 labels, and 3 noisy methods."""
    references = []
    for index in range(case_count):
        mask = np.zeros((6, *rng.integers(3, 30, 2)), int)
        for label in (1, 2, 3):
            mask[2 * label - 2, :2] = label * (index < 2 or rng.random() < 0.5)
        references.append(mask)
    methods = {
        name: [
            np.roll(mask, rng.integers(3), 1) * rng.integers(0, 2, (6, 1, 1)) for mask in references
        ]
        for name in "abc"
    }
    methods["b"][rng.integers(case_count)] = None
    methods["c"][0][1, 0, 0] = 9
    return references, methods
