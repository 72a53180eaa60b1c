"""Errors that a user can act on. The command line prints them without a traceback."""

from fastseg.redaction import redact_secrets, sanitize_message


class FastsegError(ValueError):
    """The request cannot be carried out; the message says why, and holds no URL credentials."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_secrets(arg) if isinstance(arg, str) else arg for arg in args))

    def __str__(self) -> str:
        return sanitize_message(super().__str__())


class InputError(FastsegError):
    """One input is unreadable or invalid. In a cohort it becomes a row of problems.csv."""

    def __init__(self, file: str, cause: str, remedy: str) -> None:
        super().__init__(file, redact_secrets(cause, str(file)), remedy)
        self.file, self.cause, self.remedy = self.args

    def __str__(self) -> str:
        return sanitize_message(f"{self.file}: {self.cause}. {self.remedy}.")


class ExecutionError(FastsegError):
    """Scoring failed for a reason other than an input: a defect, memory, I/O or the network.

    It never becomes a score. The run stays unfinished, and the same command resumes it.
    """


class MemoryLimitError(ExecutionError):
    """Work that smaller blocks do not reduce exceeds the memory limit."""
