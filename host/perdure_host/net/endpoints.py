"""Describes a URL's path and query without storing them, since any part may be a credential.

A segment is kept only if it is a version or a word of the fixed list below, which no credential is. Any other becomes
`~` and a 16-bit hash: enough to tell endpoints apart, and too short to confirm a guess.
"""

import re

import xxhash

_MAX_SEGMENTS = 8
_VERSION = re.compile(r"v\d{1,2}(?:(?:alpha|beta)\d?)?")
_WORDS = """
    account admin api app audio auth authorize balance batch batches billing bucket cancel capture cart channel charge
    chat check checkout comment commit completion config confirm contact content conversation create customer data
    delete document download email embedding event export feed file generate get graphql group health hook image import
    index info inventory invoice issue item job key list log login logout mail me message metric model notification
    notify oauth oauth2 object order org page pay payment payment_intent payout ping post price product profile project
    pull query read record refund release repo report request reserve response rest result rpc run search send service
    session setting ship shipment status stock stream submit subscription sync task team thread ticket token
    transaction transfer update upload user verify webhook write
"""
_KNOWN_SEGMENTS = frozenset(word + suffix for word in _WORDS.split() for suffix in ("", "s")) | {""}


def _hash_text(text: str) -> str:
    return "~" + xxhash.xxh3_64_hexdigest(text.encode())[:4]


def describe_endpoint(url: str) -> str:
    """Returns what follows the origin in an oplog entry, such as `/v1/orders/~3f2a?~9c01`."""
    address, _, query = url.partition("#")[0].partition("?")
    segments = address.partition("://")[2].split("/", _MAX_SEGMENTS)[1:]
    path = "".join(
        f"/{segment if segment in _KNOWN_SEGMENTS or _VERSION.fullmatch(segment) else _hash_text(segment)}"
        for segment in segments
    )
    return f"{path}?{_hash_text(query)}" if query else path
