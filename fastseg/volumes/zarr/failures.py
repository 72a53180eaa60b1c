"""Classify a failed read as an InputError (the store) or an ExecutionError (the environment)."""

import struct
import zipfile
import zlib
from collections.abc import Iterator

from fastseg.errors import ExecutionError, FastsegError, InputError
from fastseg.redaction import redact_secrets
from fastseg.volumes.files import check_input_caused

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error)


class AccessDeniedError(ExecutionError):
    """A server refused the credentials, which says nothing about the store."""


def is_not_found(error: BaseException) -> bool:
    """Whether the file is definitely absent.

    fsspec also raises FileNotFoundError from a refused connection, an HTTP 503 or an FTP 421.
    """
    absent = isinstance(error, FileNotFoundError | NotADirectoryError)
    return absent and not any(map(_is_transport_error, _iterate_causes(error)))


def is_access_denied(error: BaseException) -> bool:
    return any(
        isinstance(cause, PermissionError) or getattr(cause, "status", None) in (401, 403)
        for cause in _iterate_causes(error)
    )


def is_input_error(error: BaseException) -> bool:
    """Classify an error of a remote store. zipfile also raises BadZipFile for a failed read."""
    is_intact = not any(map(_is_transport_error, _iterate_causes(error)))
    return is_intact and isinstance(error, (FileNotFoundError, *_ZIP_ERRORS))


def convert_read_error(error: Exception, name: str, subject: str, remote: bool) -> FastsegError:
    """Return the error to raise where `subject` of the store `name` could not be read."""
    if not remote:
        check_input_caused(error, name)
    if is_not_found(error):
        return InputError(name, f"{subject} does not exist", "Check the path")
    origin = next(filter(_is_transport_error, _iterate_causes(error)), error)
    cause = f"{subject} could not be read ({type(origin).__name__}: {origin})"
    if not remote or is_input_error(error):
        return InputError(name, cause, "Check that the store is complete and that you may read it")
    remedy = "Check the connection and your credentials, then run again"
    error_type = AccessDeniedError if is_access_denied(error) else ExecutionError
    return error_type(f"{name}: {redact_secrets(cause, name)}. {remedy}.")


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # An implicit context may be an unrelated exception that the caller was handling.
        implicit = error.__context__ if isinstance(error, zipfile.BadZipFile) else None
        error = error.__cause__ or implicit


def _is_transport_error(error: BaseException) -> bool:
    library = type(error).__module__.partition(".")[0]
    if library == "aiohttp":
        return getattr(error, "status", None) not in (404, 410)
    if library == "ftplib":
        return not str(error).startswith("550")
    return isinstance(error, OSError) and not isinstance(
        error, FileNotFoundError | NotADirectoryError
    )
