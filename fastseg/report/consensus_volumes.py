"""Write a case's STAPLE consensus as NIfTI volumes on the first rater's grid."""

import re
from pathlib import Path

import numpy as np

from fastseg.engine.consensus import CaseConsensus, LabelConsensus
from fastseg.errors import FastsegError, InputError
from fastseg.report.file_names import make_file_stem
from fastseg.report.nifti_output import MAX_NIFTI_VOXELS, write_nifti
from fastseg.rle.runs import decode_runs, invert_runs, subtract_runs, to_runs

_MANIFEST = ".fastseg-consensus"  # lists the files that an earlier command wrote


def list_earlier_consensus(directory: Path) -> list[Path]:
    """Return the files in `directory`. Raise if fastseg did not write one of them."""
    manifest = directory / _MANIFEST
    if directory.is_file():
        raise FastsegError(f"--consensus-out must be a directory, but {directory} is a file.")
    written = set(manifest.read_text("utf-8").split("\0")) if manifest.exists() else set()
    files = [path for path in directory.rglob("[!.]*") if not path.is_dir()]
    for path in files:
        if path.relative_to(directory).as_posix() not in written:
            raise FastsegError(
                f"--consensus-out holds files that are not a consensus, such as {path}."
                " Name a new or empty directory."
            )
    return files


def clear_consensus_directory(directory: Path) -> None:
    for path in list_earlier_consensus(directory):
        path.unlink()
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _MANIFEST).write_text("")


def write_consensus(
    consensus: CaseConsensus, directory: Path, case: str, as_label_map: bool
) -> list[Path]:
    """Write `case.nii.gz` with every id, or `case/label.nii.gz` for each structure."""
    box, labels = consensus.context.volume_box, consensus.labels
    if box.voxel_count > MAX_NIFTI_VOXELS:
        cause = (
            f"it has {box.voxel_count:,} voxels, past the limit of {MAX_NIFTI_VOXELS:,} for NIfTI"
        )
        raise InputError(consensus.context.name, cause, "Omit --consensus-out")

    def write_volume(volume: np.ndarray, *parts: str) -> Path:
        name = "/".join(map(_make_file_name, parts)) + ".nii.gz"
        with open(directory / _MANIFEST, "a", encoding="utf-8") as manifest:
            manifest.write(name + "\0")
        (directory / name).parent.mkdir(exist_ok=True)
        write_nifti(volume, consensus.context.grid, box, directory / name)
        return directory / name

    if as_label_map:
        return [write_volume(_build_label_map(consensus), case)]
    masks = {str(label.key): _select_foreground(consensus, label)[0] for label in labels}
    if len(consensus.ignored):
        masks["ignore"] = consensus.ignored
    return [
        write_volume(decode_runs(to_runs(mask), box.shape, np.uint8), case, name)
        for name, mask in masks.items()
    ]


def _make_file_name(text: str) -> str:
    """Keep a name that is portable, so that the file pairs with its case or structure."""
    is_portable = re.fullmatch(r"\w[\w .,()+&'=@-]*", text) and len(text.encode()) <= 200
    return text if is_portable else make_file_stem(text)


def _select_foreground(
    consensus: CaseConsensus, label: LabelConsensus
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted intervals whose probability is at least 0.5, and those probabilities."""
    intervals, probabilities = label.estimate.intervals, label.estimate.probabilities
    if label.estimate.unmarked_probability >= 0.5:
        unmarked = invert_runs(to_runs(intervals), consensus.context.volume_box)
        unmarked = subtract_runs(unmarked, to_runs(consensus.ignored))[:, :2]
        intervals = np.concatenate([intervals, unmarked])
        added = np.full(len(unmarked), label.estimate.unmarked_probability)
        order = intervals[:, 0].argsort()
        intervals, probabilities = intervals[order], np.append(probabilities, added)[order]
    return intervals[probabilities >= 0.5], probabilities[probabilities >= 0.5]


def _build_label_map(consensus: CaseConsensus) -> np.ndarray:
    """Where the consensus masks of two ids overlap, the more probable id wins."""
    ids = [int(label.key) for label in consensus.labels]
    stored_ids = [*ids, consensus.ignore_id or 0]
    dtype = np.result_type(*map(np.min_scalar_type, (min(stored_ids), max(stored_ids))))
    box = consensus.context.volume_box
    volume = decode_runs(to_runs(consensus.ignored, stored_ids[-1]), box.shape, dtype.type).ravel()
    candidates = [
        (probability, -id, start, stop)
        for id, label in zip(ids, consensus.labels, strict=True)
        for (start, stop), probability in zip(
            *(array.tolist() for array in _select_foreground(consensus, label)), strict=True
        )
    ]
    for _, negated_id, start, stop in sorted(candidates):
        volume[start:stop] = -negated_id
    return volume.reshape(box.shape)
