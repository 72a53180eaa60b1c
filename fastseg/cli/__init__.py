"""The command line. Each command is a module of this package that defines `command`."""

import gc
import io
import logging
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Any, TextIO

import click

from fastseg import __version__
from fastseg.errors import FastsegError
from fastseg.redaction import sanitize_message
from fastseg.settings.boundary import is_command_line

_COMMANDS = [
    "demo",
    "score",
    "check",
    "convert",
    "summary",
    "rank",
    "check-regression",
    "report",
    "export-errors",
    "compare-raters",
    "ap",
    "benchmark",
    "compile-kernels",
]


class _CommandError(click.ClickException):
    exit_code = 2


class _StderrHandler(logging.Handler):
    """Sends the package's log to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar replaces the stream to keep itself below.
        with suppress(OSError):  # a note that cannot be shown must not stop a run
            print(record.getMessage(), file=sys.stderr, flush=True)


class _BrokenPipeTolerantFile(io.FileIO):
    """Discards output after a broken pipe, so that the command keeps its exit status."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def _wrap_stream(stream: TextIO | None) -> TextIO:
    """Return a standard stream that accepts any text, even when it or its pipe is closed."""
    if stream is None:
        return open(os.devnull, "w", errors="backslashreplace")
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    stream.reconfigure(errors="backslashreplace")
    if stream.isatty() or stream.seekable():
        return stream
    # Unbuffered: after an interrupt within `write`, a BufferedWriter would repeat the bytes.
    pipe = _BrokenPipeTolerantFile(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        module_name = "fastseg.cli." + name.replace("-", "_")
        return import_module(module_name).command if name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("fastseg"), _StderrHandler()
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        token = is_command_line.set(True)
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            # `format_message` may quote an argument; a usage error keeps its hint.
            message = sanitize_message(error.format_message())
            if isinstance(error, click.UsageError) and message != error.format_message():
                raise click.UsageError(message, error.ctx) from None
            raise
        except (click.exceptions.Exit, click.Abort):
            raise
        except (FastsegError, OSError) as error:
            raise _CommandError(sanitize_message(str(error))) from error
        except Exception as error:  # Python's own exit status, 1, would mean "finished"
            details = sanitize_message(traceback.format_exc())
            raise _CommandError(f"fastseg failed unexpectedly.\n{details}") from error
        except KeyboardInterrupt as interrupt:
            log.warning(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]))
            ctx.exit(130)
        finally:
            is_command_line.reset(token)
            log.removeHandler(handler)
            log.setLevel(logging.NOTSET)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the process's entry point, which may change process-wide state."""
        # Nothing here multiplies large matrices, and idle BLAS threads spin as they start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # Batch systems preempt with SIGTERM. Ending as on Ctrl-C also cancels a cluster's jobs.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        sys.stdout, sys.stderr = _wrap_stream(sys.stdout), _wrap_stream(sys.stderr)
        # Collections traverse every imported object. Fewer of them save about 0.15 s of CPU
        # time during imports, and freezing the objects saves about 0.4 s at exit.
        gc.set_threshold(20_000, 50, 100)
        try:
            return self.main(*args, **kwargs)
        finally:
            gc.freeze()


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="fastseg")
def main() -> None:
    """Score CT and MRI segmentations against their references, exactly and fast.

    Start with `fastseg demo`. The exit status is 0 if every case was scored, 1 if a case had a
    problem, 2 if the command was refused or could not finish, and 3 if check-regression failed.
    """
