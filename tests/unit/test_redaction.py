"""Credentials in the text of exceptions."""

import pytest

from perdure._runtime.redaction import redact_credentials


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("with url: /v1?api_key=abc&page=2 (Caused by", "with url: /v1?api_key=***&page=2 (Caused by"),
        ("for url 'https://a.example/?appid=0123456789'", "for url 'https://a.example/?appid=***'"),
        ("https://user:p@ss@a.example/x?Token=a.b", "https://***@a.example/x?Token=***"),
        ("postgres://user:password@db/name", "postgres://***@db/name"),
        ("/login?next=/a?key=abc", "/login?next=***"),
        ("nonnumeric port: 'password@a.example'", "nonnumeric port: '***@a.example'"),
        ("Invalid header value b'Bearer abc\\n'", "Invalid header value b'***'"),
        ("in header value: ' abc'", "in header value: '***'"),
        ("is x=123456789? Write to a@b.example", "is x=123456789? Write to a@b.example"),
        ("https://a.example/@user?page=2", "https://a.example/@user?page=2"),
    ],
)
def test_credentials_are_redacted_and_other_text_is_kept(text, expected):
    assert redact_credentials(text) == redact_credentials(expected) == expected
