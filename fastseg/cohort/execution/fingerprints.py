"""Digests that identify a pair, and the state of its files. None depends on a password."""

from typing import NamedTuple

from fastseg import __version__
from fastseg.cohort.discovery.file_index import Files, map_paths
from fastseg.cohort.discovery.links import make_tree_scanner
from fastseg.cohort.discovery.pairing import Case
from fastseg.parallel.resources import BlockwiseRequiredError
from fastseg.redaction import redact_secrets, remove_password
from fastseg.volumes.digests import compute_digest
from fastseg.volumes.directory_trees import Mapper, TreeScanner
from fastseg.volumes.opening import compute_fingerprint


class CaseFingerprints(NamedTuple):
    """A fingerprint changes whenever its files do. It is None for no file, or an unknown state."""

    reference: str | None
    predictions: dict[str, str | None]  # by method

    def combine(self, method: str) -> bytes:
        """Return the fingerprint of a journal entry, which also changes with fastseg's version."""
        return compute_digest((__version__, self.reference, self.predictions[method]))


def compute_pair_key(case: Case, method: str) -> bytes:
    return compute_digest(
        (case.id, method, redact_files(case.reference), redact_files(case.predictions[method]))
    )


def redact_files(files: Files | None) -> Files | None:
    return files and map_paths(redact_secrets, files)


def read_fingerprints(case: Case, scanner: TreeScanner | None = None) -> CaseFingerprints:
    predictions = {name: read_fingerprint(x, scanner) for name, x in case.predictions.items()}
    return CaseFingerprints(read_reference_fingerprint(case, scanner), predictions)


def read_reference_fingerprint(case: Case, scanner: TreeScanner | None = None) -> str | None:
    """The scan counts as a part of the reference, since it may define the grid."""
    fingerprint = read_fingerprint(case.reference, scanner)
    if case.images is None or fingerprint is None:
        return fingerprint
    images = read_fingerprint(case.images, scanner)
    return images and fingerprint + images


def read_fingerprint(files: Files | None, scanner: TreeScanner | None = None) -> str | None:
    if files is None:
        return None
    try:
        state = compute_fingerprint(files, scanner)
    except BlockwiseRequiredError:
        raise
    except Exception:  # ignored here: scoring raises the same error and reports it
        return None
    # The query is included because it can select the object, as `?versionId=` does.
    return compute_digest((map_paths(remove_password, files), state)).hex()


def find_changed_files(case: Case, previous: CaseFingerprints, map_tasks: Mapper) -> Files | None:
    """Return the first input that has changed since `previous` was read."""
    if (current := read_fingerprints(case, make_tree_scanner(case, map_tasks))) == previous:
        return None
    # A store that cannot be listed has a new fingerprint each time, which shows no change.
    states = previous, current, read_fingerprints(case, make_tree_scanner(case, map_tasks))
    inputs = case.reference, *case.predictions.values()
    columns = ((state.reference, *state.predictions.values()) for state in states)
    for files, before, after, repeated in zip(inputs, *columns, strict=True):
        if before != after == repeated:
            return files
    return None
