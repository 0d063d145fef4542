"""A check of each parser that takes any bytes: it must refuse them with its own error, or read them faithfully.

`tests/fuzz.py` runs these under atheris.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, get_args

import msgspec

from perdure import SnapshotError, SnapshotPart, codec
from perdure._runtime.context import Principal
from perdure.snapshots import multipart, payload
from perdure_host.api import retry_syntax, syntax
from perdure_host.errors import InvalidRequest
from perdure_host.oplog import encoding
from perdure_host.oplog import entries as e
from perdure_host.replay.retries import read_rule


class Parser(NamedTuple):
    #: Returns whether the parser took the data.
    check: Callable[[bytes], bool]
    #: Valid data, for a fuzzer to start from.
    examples: list[bytes]


def call_syntax(data):
    # This is how a command's argument arrives.
    text = data.decode(errors="surrogateescape")
    with contextlib.suppress(InvalidRequest):
        syntax.parse_id(text)
    with contextlib.suppress(InvalidRequest):
        codec.dumps(syntax.parse_value(text)).encode()
    try:
        target, method, arguments = syntax.parse_call(text)
    except InvalidRequest:
        return False
    assert target.agent_type.isidentifier() and method.isidentifier()
    written = codec.dumps([target.arguments.positional, target.arguments.named, arguments.positional, arguments.named])
    assert codec.dumps(codec.loads(written.encode())) == written
    return True


def retry_policy(data):
    policy, _, when = data.decode(errors="surrogateescape").partition("\n")
    try:
        rule = retry_syntax.parse_rule(policy, when or None, 0)
    except InvalidRequest:
        return False
    assert read_rule(rule).priority == 0
    return True


def parse_envelope(data):
    is_bytes = data.startswith(b"\x02")

    def copy(data):
        if is_bytes:
            return b"".join(payload.write_bytes(*payload.read_bytes(data)))
        return b"".join(payload.write_contents(payload.read_contents(payload.JSON, data), force_multipart=False)[1])

    try:
        written = copy(data)
    except SnapshotError:
        return False
    except codec.CodecError as error:
        # A number such as 1e999 is JSON, and is left for its field's type to refuse.
        assert "Out of range float" in str(error)
        return True
    assert copy(written) == written
    return True


def multipart_payload(data):
    mime_type = "multipart/mixed; boundary=B"
    try:
        parts = multipart.decode_parts(mime_type, data)
        contents = payload.read_contents(mime_type, data)
    except SnapshotError:
        return False
    assert len(parts) == 1 + len(contents.parts) + len(contents.images)
    mime_type, pieces = multipart.encode_parts(parts)
    assert multipart.decode_parts(mime_type, b"".join(pieces)) == parts
    return True


def entries(data):
    try:
        # With the key as the content, the fuzzer decides what a blob holds.
        read = encoding.decode(data, lambda key: key)
    except ValueError:
        return False
    assert all(isinstance(entry, e.Entry) for entry in read)
    return True


def _encode_multipart(contents):
    mime_type, pieces = payload.write_contents(contents, force_multipart=True)
    return b"".join(pieces).replace(mime_type.partition("=")[2].encode(), b"B")


def _build_entry(cls):
    given = {"failure": e.Failure("exception", "KeyError", "é"), "effect": e.Effect.WRITE_REMOTE, "mode": "auto"}
    by_type = {int: 7, float: 0.5, str: "text", bytes: b"bytes", bool: True}
    fields = msgspec.structs.fields(cls)
    given |= {"payload": [b"key"], "queue": [7], "calls": [7], "timers": [(7, 7)]}
    return cls(*(given.get(field.name, by_type.get(field.type)) for field in fields))


_USER = Principal("user", {"name": "é"})
_CONTENTS = payload.Contents(
    _USER, {"a": [1, -0.0, None]}, {"x": SnapshotPart(b"1\r\n", "text/plain")}, {"db": b"\0"}, {"file": "/a.db"}
)
PARSERS = {
    "calls": Parser(
        call_syntax,
        [
            b'Counter("a").increment(by=2)',
            b'A(1, b=[2.5, -inf])[123e4567-e89b-12d3-a456-426614174000].m({"k": (true, None)}, {1: b"x"}, {2})',
            b"A('\\u00e9').m(Decimal('1.10'), float('nan'), 0x10, 1e3)",
        ],
    ),
    "retries": Parser(
        retry_policy,
        [b"exponential('100ms').max_retries(5)", b"periodic(2).jitter(0.5)\nstatus_in(503) | ~status_in(404)"],
    ),
    "envelopes": Parser(
        parse_envelope,
        [
            b"".join(
                payload.write_contents(payload.Contents(_USER, {"a": [1, 2.5, "\0"]}, {}, {}, {"db": "/a"}), False)[1]
            ),
            b"".join(payload.write_bytes(_USER, b"data")),
        ],
    ),
    "multipart": Parser(
        multipart_payload, [_encode_multipart(_CONTENTS), _encode_multipart(payload.Contents(Principal(), None))]
    ),
    "entries": Parser(
        entries,
        [
            *(encoding.encode([_build_entry(cls)], {}) for cls in get_args(e.AnyEntry)),
            encoding.encode([e.End(1, 2, ["ok", {"a": 1.5}, bytes(encoding.BLOB_THRESHOLD_BYTES + 1)])], {}),
        ],
    ),
}
