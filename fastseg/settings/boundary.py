"""The boundary of the Python API: it checks keywords, and rewrites flags in messages as keywords.

Messages are written with command-line flags, which the command line and problems.csv show.
"""

import difflib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, get_args

from fastseg.errors import FastsegError, InputError
from fastseg.settings.keywords import (
    CohortOptions,
    RankOptions,
    RegressionOptions,
    ReportOptions,
    SummaryOptions,
)
from fastseg.settings.model import OPTIONS_BY_KEYWORD
from fastseg.settings.options import BOOLEAN

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

is_command_line = ContextVar("is_command_line", default=False)

_KEYWORDS = {"out", "overwrite", "method"}.union(
    *(
        options.__annotations__
        for options in (
            CohortOptions,
            RankOptions,
            RegressionOptions,
            ReportOptions,
            SummaryOptions,
        )
    )
)
# A flag or a value ends at a space or at punctuation, unlike the start of a file name.
_TOKEN_END = r"(?=[.,;:)`]*(?:\s|$))"
_FLAG_PATTERN = rf"(?<![^\s(`])--(?P<flag>[a-z-]+)(?: (?P<value>\w+(?:\.\w+)?))?{_TOKEN_END}"
_COMMAND_PATTERN = r"fastseg [a-z-]+ --[a-z-]+"


def translate_flags(message: str, arguments: Iterable[Any] = ()) -> str:
    """Rewrite `--channels exclusive` as `channels="exclusive"`, unless a command is running.

    Unknown flags, quoted commands, and the paths and strings in `arguments` stay unchanged.
    """
    if is_command_line.get():
        return message
    texts = [str(value) for value in arguments if isinstance(value, str | os.PathLike)]
    literals = [re.escape(text) for text in texts if "--" in text]
    return re.sub("|".join([*literals, _COMMAND_PATTERN, _FLAG_PATTERN]), _format_keyword, message)


def _format_keyword(match: re.Match[str]) -> str:
    keyword, value = (match["flag"] or "").replace("-", "_"), match["value"] or ""
    if keyword not in _KEYWORDS:
        return match[0]
    value_type = OPTIONS_BY_KEYWORD[keyword].value_type if keyword in OPTIONS_BY_KEYWORD else None
    if value_type is BOOLEAN or keyword in ("overwrite", "skip_missing", "split_frames"):
        return f"{keyword}=True {value}".rstrip()
    if re.fullmatch(r"[\d.]+", value):
        return f"{keyword}={value}"
    if value[:1].isdigit() or (value_type and value in value_type.choices):
        return f'{keyword}="{value}"'
    return f"{keyword}= {value}".rstrip()


def public_function(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function: reject unknown keywords, and translate flags in its errors.

    The valid keywords are the named parameters and the keys of an `Unpack[...]` annotation.
    """
    keywords: set[str] = set()
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind is parameter.VAR_KEYWORD
        keywords.update(
            get_args(parameter.annotation)[0].__annotations__ if is_variadic else [name]
        )

    @functools.wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if keyword := min(kwargs.keys() - keywords, default=None):
            similar = difflib.get_close_matches(keyword, keywords, 1)
            hint = f" Did you mean {similar[0]!r}?" if similar else ""
            raise TypeError(
                f"{function.__qualname__}() got an unexpected keyword argument {keyword!r}.{hint}"
            )
        try:
            return function(*args, **kwargs)
        except FastsegError as error:
            translate_error(error, [*args, *kwargs.values()])
            raise

    return call_function


def translate_error(error: FastsegError, arguments: Iterable[Any] = ()) -> FastsegError:
    """Apply `translate_flags` to `error` in place, and return it. Its `file` stays unchanged."""
    arguments = [*arguments, getattr(error, "file", None)]
    error.args = tuple(
        translate_flags(arg, arguments) if isinstance(arg, str) else arg for arg in error.args
    )
    if isinstance(error, InputError):
        error.file, error.cause, error.remedy = error.args
    return error
