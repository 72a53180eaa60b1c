"""A cohort as it is scored without fastseg: nibabel or zarr, then exacta, one process per core.

Run by `bench.cohort` as: python -m bench.peer_cohort DIRECTORY OUT.csv WORKERS
"""

import csv
import json
import multiprocessing
import sys
from pathlib import Path

import numpy as np

from bench.peers import METRICS, score_with_exacta


def read_volume(path: Path) -> np.ndarray:
    """Read the axes z, y, x in C order, without a copy."""
    if path.suffix == ".zarr":
        import zarr

        # A converted store has the axes x, y, z, x fastest: Fortran order avoids a transposition.
        with zarr.config.set({"array.order": "F"}):
            return zarr.open_array(path / "0", mode="r")[...].T
    import nibabel

    return np.asanyarray(nibabel.load(path).dataobj).T


def score_case(
    case: str, reference: Path, prediction: Path, spacing: list[float], labels: list[int]
) -> list[list[object]]:
    sides = [read_volume(reference), read_volume(prediction)]
    # PyTorch takes neither floats as labels nor the wider unsigned types.
    sides = [side if side.dtype.char in "Bbhil" else side.astype(np.int32) for side in sides]
    if not labels:
        return []
    if labels[-1] > 1.5 * len(labels):  # otherwise renumbering costs more than it saves
        table = np.zeros(labels[-1] + 1, np.min_scalar_type(-len(labels) - 1))
        table[labels] = np.arange(1, len(labels) + 1)
        sides = [table[side] for side in sides]
    else:
        labels = list(range(1, labels[-1] + 1))
    values = score_with_exacta(*sides, len(labels), spacing, "surfels")
    rows = zip(labels, values, strict=True)
    return [[case, label, *row] for label, row in rows if not np.isnan(row[0])]


def main(directory: Path, out: Path, workers: int) -> None:
    import exacta.functional  # noqa: F401  # once, before the workers are forked
    import torch

    torch.set_num_threads(1)
    spacings = json.loads((directory.parent / "spacings.json").read_text())
    labels = json.loads((directory / "labels.json").read_text())
    cases = []
    for path in sorted((directory / "reference").iterdir()):
        case = path.name.partition(".")[0]
        prediction = directory / "prediction" / path.name
        cases.append((case, path, prediction, spacings[case], labels.get(case, [])))
    with multiprocessing.get_context("fork").Pool(workers) as pool, out.open("w") as file:
        writer = csv.writer(file)
        writer.writerow(["case", "label", *METRICS])
        for rows in pool.starmap(score_case, cases, chunksize=1):
            writer.writerows(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
