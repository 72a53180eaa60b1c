"""Making a mask, writing a NIfTI file and invoking the command line, which most tests need."""

from pathlib import Path

import nibabel
import numpy as np
from click.testing import CliRunner

from fastseg.cli import main


def save_nifti(path, array, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    affine = np.eye(4) if affine is None else affine
    nibabel.Nifti1Image(array, affine, dtype=array.dtype).to_filename(path)


def invoke_cli(*arguments, exit_code=None):
    """Run a command in this process. Assert its `exit_code`, if one is given."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert exit_code in (None, result.exit_code), result.output
    return result


def read_cli_output(*arguments):
    """Return the standard output of a command, which must succeed."""
    return invoke_cli(*arguments, exit_code=0).stdout


def make_cube(size=6, offset=2, value=1):
    """Return a volume of 16³ voxels with one cube, which `offset` moves along the first axis."""
    array = np.zeros((16, 16, 16), np.uint8)
    array[offset : offset + size, 2 : 2 + size, 2 : 2 + size] = value
    return array
