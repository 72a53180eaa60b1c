import numpy as np
import pytest

import fastseg
from fastseg.report.figures import curves
from tests.helpers import save_nifti


def score_probabilities(directory, **options):
    """Each of 5 cases has one lesion, predicted at 0.875, and a false one at 0.625."""
    reference, prediction = np.zeros((2, 8, 8, 8), np.float32)
    reference[1:3, 1:3, 1:3], prediction[1:3, 1:3, 1:3], prediction[6, 6, 6] = 1, 0.875, 0.625
    for name, array in {
        "gt": reference,
        "a": prediction,
        "b": prediction * (1 - reference),
    }.items():
        for case in range(5):
            save_nifti(directory / name / f"{case}.nii", array)
    return fastseg.score_cohort(directory / "gt", [directory / "a", directory / "b"], **options)


@pytest.mark.parametrize(
    ("options", "function_name", "section", "expected_points"),
    [
        ({"metrics": "lesion_ap,froc@1"}, "plot_froc_curves", "froc", [[0, 0], [0, 1], [1, 1]]),
        (
            {"metrics": "ece", "threshold": 0.5},
            "plot_reliability_diagram",
            "calibration",
            [[0, 0], [0.625, 0], [0.875, 1]],
        ),
    ],
)
def test_report_plots_pooled_curves(
    tmp_path, monkeypatch, options, function_name, section, expected_points
):
    plot, curve_points = getattr(curves, function_name), []

    def record_figure(*arguments):
        figure = plot(*arguments)
        curve_points.append(figure.axes[0].lines[-2].get_xydata()[:3].tolist())
        return figure

    monkeypatch.setattr(curves, function_name, record_figure)
    path = score_probabilities(tmp_path, **options).report(
        tmp_path / "r.html", worst=1, baseline="b"
    )
    text = path.read_text(encoding="utf-8")
    assert f'<section id="{section}">' in text
    assert "better than b" in text
    assert "No picture" not in text
    assert curve_points == [expected_points]
