"""Removes credentials from the text of an exception. HTTP libraries quote URLs and header values in theirs."""

import re

#: Matches within the name of a header or query parameter that holds a credential.
CREDENTIAL_NAME = "auth|key|token|secret|pass|cookie|session|sig|credential"
#: A value of this length may be a credential under any name.
MIN_CREDENTIAL_LENGTH = 8
_REDACTED = "***"
# urllib parses a URL's password as the start of its port.
_USERINFO = r"""(?:(?<=://)|(?<=nonnumeric port: '))[^\s/?#"<>]+(?=@)"""
_QUERY = r"""\?[^\s"<>]+"""
_PARAMETER = r"""([?&][^=&?]*)=([^&]*[^&'),.:;\]])"""
# The messages of http.client and of requests for a header value that they reject.
_HEADER_VALUE = r"""((?:Invalid header value|in header value:) b?)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""


def _redact_parameter(parameter: re.Match[str]) -> str:
    name, value = parameter.groups()
    is_credential = len(value) >= MIN_CREDENTIAL_LENGTH or re.search(CREDENTIAL_NAME, name, re.IGNORECASE)
    return f"{name}={_REDACTED}" if is_credential else parameter[0]


def redact_credentials(text: str) -> str:
    """Return `text` with `***` for URL userinfo, query credentials and rejected header values. Idempotent."""
    text = re.sub(_USERINFO, _REDACTED, text)
    text = re.sub(_QUERY, lambda query: re.sub(_PARAMETER, _redact_parameter, query[0]), text)
    return re.sub(_HEADER_VALUE, rf"\1'{_REDACTED}'", text)
