"""Every public function has a NumPy-style docstring, and its example runs."""

import doctest
import inspect
from pathlib import Path

import nibabel
import numpy as np
import pytest

import fastseg

NAMESPACES = {
    "fastseg": (fastseg, fastseg.__all__),
    "soft": (fastseg.soft, fastseg.soft.__all__),
    "boxes": (fastseg.boxes, fastseg.boxes.__all__),
    "Run": (fastseg.Run, [name for name in vars(fastseg.Run) if not name.startswith("_")]),
    "Scorer": (fastseg.Scorer, ["update", "merge", "compute_mean", "to_run"]),
}
FUNCTIONS = {
    f"{prefix}.{name}": getattr(namespace, name)
    for prefix, (namespace, names) in NAMESPACES.items()
    for name in names
    if inspect.isfunction(getattr(namespace, name))
}


@pytest.fixture
def example_cohort(tmp_path, monkeypatch):
    """Two cases, for which `ours` has Dice 1 and `baseline` has Dice 0.8."""
    monkeypatch.chdir(tmp_path)
    for directory, length in {"gt": 3, "ours": 3, "baseline": 2}.items():
        Path(directory).mkdir()
        mask = np.zeros((6, 6, 6), np.uint8)
        mask[:length, :2, :2] = 1
        for case in "ab":
            nibabel.Nifti1Image(mask, np.eye(4)).to_filename(f"{directory}/{case}.nii.gz")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_names_every_parameter(name):
    section = inspect.getdoc(FUNCTIONS[name]).partition("Parameters\n----------\n")[2]
    parameters = inspect.signature(FUNCTIONS[name]).parameters
    documented = {
        parameter.strip("* ")
        for line in section.splitlines()
        if not line.startswith(" ")
        for parameter in line.partition(" : ")[0].split(",")
    }
    assert section
    assert parameters.keys() - documented <= {"self", "options"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_example_gives_documented_output(name, example_cohort):
    function = FUNCTIONS[name]
    namespace = {"fastseg": fastseg, "np": np, function.__name__: function}
    example = doctest.DocTestParser().get_doctest(function.__doc__, namespace, name, None, 0)
    results = doctest.DocTestRunner(verbose=False).run(example)
    assert results.attempted
    assert not results.failed
