"""Makes text safe to store or print: no URL credentials, and no terminal control characters."""

import logging
import re

REDACTED = "***"

# A password may hold an unencoded "/", as S3 secret keys do. "host:80/a@b" and "a::b" hold none.
_USERINFO = re.compile(
    r"(?<=://)(?:[^\s/:@\[\"]*:(?!:|\d+[/?]|[/\\])(?:(?!://)[^\s@\"])*@(?:[^\s/?\"]*@)?"
    r"|[^\s/?\"]+@)"
)
# Trailing punctuation belongs to the message around the URL.
_QUERY = re.compile(r"(?:\?|%3[Ff])[^\s\"]*[^\s\"'.,:;)\]}>]")


def redact_secrets(text: str, location: str = "") -> str:
    """Replace the userinfo and the query of each URL in `text`.

    Libraries also quote a URL's path without its scheme. Such a query is replaced if it follows a
    URL in `text`, or if `location`, the subject of `text`, is a URL.
    """
    start = 0 if "://" in location else text.find("://")
    if start < 0:
        return text
    for userinfo in _USERINFO.findall(location):
        text = text.replace(userinfo, f"{REDACTED}@")
    return text[:start] + _QUERY.sub(f"?{REDACTED}", _USERINFO.sub(f"{REDACTED}@", text[start:]))


def remove_credentials(location: str) -> str:
    """Return `location` without a URL's userinfo and query, for deriving names from it."""
    return _USERINFO.sub("", location).partition("?")[0] if "://" in location else location


def remove_password(location: str) -> str:
    """Return `location` without a URL's password, which could be guessed from its digest."""
    if "://" not in location:
        return location
    return _USERINFO.sub(lambda match: match[0].partition(":")[0].rstrip("@") + "@", location)


def escape_control_characters(text: str) -> str:
    """Replace line breaks and other non-printable characters with escape sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def sanitize_message(text: str) -> str:
    """Redact secrets, and escape every unprintable character except the newline."""
    return "\n".join(map(escape_control_characters, redact_secrets(text).split("\n")))


def _sanitize_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = sanitize_message(record.getMessage()), None
    return True


logging.getLogger("fastseg").addFilter(_sanitize_log_record)
