import logging
import pickle

import pytest

from fastseg.errors import ExecutionError, InputError
from fastseg.redaction import redact_secrets, remove_credentials, remove_password


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://user:SECRET@host:80/a.zarr", "http://***@host:80/a.zarr"),
        ("https://SECRET@host/a", "https://***@host/a"),
        ("ftp://me@lab.org:SECRET@host/a", "ftp://***@host/a"),
        ("ftp://me:SE@CRET@host/a", "ftp://***@host/a"),
        ("s3://KEY:SE/CRET@bucket/a", "s3://***@bucket/a"),
        ("https://host/case 2.zarr?sig=SE/CRET&b=1", "https://host/case 2.zarr?***"),
        ("zip://a::simplecache::ftp://u:SECRET@h/a.zip", "zip://a::simplecache::ftp://***@h/a.zip"),
        ("403, url='http://h/a?t=SECRET/zarr.json'.", "403, url='http://h/a?***'."),
        ('{"a": "http://h/a?SECRET", "b": "c"}', '{"a": "http://h/a?***", "b": "c"}'),
        ("http://[::1]:80/a@2x.zarr", "http://[::1]:80/a@2x.zarr"),
        ("http://host:80/a@2x.zarr", "http://host:80/a@2x.zarr"),
        ("/data/me@lab/a?b=1.nii", "/data/me@lab/a?b=1.nii"),
    ],
)
def test_userinfo_and_query_are_redacted(text, expected):
    assert redact_secrets(text) == redact_secrets(expected) == expected


def test_credentials_are_removed():
    assert remove_credentials("http://u:SECRET@h/a?t=SECRET") == "http://h/a"
    assert remove_password("http://u:SECRET@h/a?version=2") == "http://u@h/a?version=2"


def test_errors_and_logs_contain_no_secrets_or_control_characters(caplog):
    url = "http://u:SECRET@h/a\x1b.zarr?t=SECRET"
    errors = [InputError(url, "u:SECRET@h has no /a?t=SECRET", "Retry"), ExecutionError(url)]
    logging.getLogger("fastseg").warning("Reading %s", url)
    for error in (*errors, *pickle.loads(pickle.dumps(errors))):
        assert "SECRET" not in f"{error} {error!r} {vars(error)}"
        assert "a\\x1b.zarr" in str(error)
    assert caplog.messages == ["Reading http://***@h/a\\x1b.zarr?***"]
