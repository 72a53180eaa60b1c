"""Read DICOM elements through pydicom, with errors that never quote a file's content."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pydicom
from pydicom.pixels import get_decoder
from pydicom.uid import UID

from fastseg.errors import FastsegError, InputError
from fastseg.volumes.files import translate_read_errors
from fastseg.volumes.limits import DAMAGED_REMEDY


@contextmanager
def translate_dicom_errors(path: str, format_name: str) -> Iterator[None]:
    """As `translate_read_errors`, without the parser's message, which may quote patient data."""
    with translate_read_errors(path, format_name):
        try:
            yield
        except FastsegError:
            raise
        except (ValueError, TypeError, AttributeError, LookupError, NotImplementedError):
            cause = f"the file is damaged or is not {format_name}: an element is missing or invalid"
            raise InputError(path, cause, DAMAGED_REMEDY) from None


def check_decoder(syntax: UID, path: str) -> None:
    """Raise InputError unless pydicom can decode pixels in the transfer syntax `syntax`."""
    try:
        is_available = get_decoder(syntax).is_available
    except NotImplementedError as error:
        cause = f"pydicom does not support its transfer syntax, {syntax.name}"
        raise InputError(path, cause, "Export it uncompressed") from error
    if not is_available:
        cause = f"pydicom has no decoder for {syntax.name}"
        raise InputError(path, cause, 'Run: pip install "pydicom[pixeldata]"')


def get_raw_value(dataset: pydicom.Dataset, tag: int) -> bytes:
    """Return the stored text of an element that was not accessed before, without its padding."""
    element = dataset.get_item(tag)
    return b"" if element is None else (element.value or b"").strip(b" \0")


def parse_decimals(text: bytes) -> np.ndarray:
    """Parse a decimal string. pydicom would create and validate one object per number."""
    values = np.array(text.split(b"\\") if text else [], float)
    if not (np.abs(values) < 1e9).all():
        raise ValueError("expected finite decimals below 1e9")
    return values
