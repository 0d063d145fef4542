"""The multipart wire format (S13 to S15)."""

import email.parser
import email.policy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import MultipartSnapshot, Principal, SnapshotError, SnapshotPart
from perdure.snapshots import payload
from perdure.snapshots.multipart import _FIRST_BOUNDARY
from support.native import App

BOUNDARY = _FIRST_BOUNDARY.encode()
FRAGMENTS = st.sampled_from([b"\r", b"\n", b"\r\n", b"--", BOUNDARY, b"\r\n--" + BOUNDARY + b"--\r\n"])
BODIES = st.lists(FRAGMENTS | st.binary(max_size=20), max_size=5).map(b"".join)
PARTS = st.dictionaries(
    st.from_regex(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,8}", fullmatch=True) | st.sampled_from(["state", "__proto__"]),
    st.builds(SnapshotPart, BODIES, st.sampled_from(["application/octet-stream", "Text/Plain"])),
    max_size=4,
)


def write(state, parts):
    mime_type, pieces = payload.write_contents(payload.Contents(Principal(), state, parts), force_multipart=True)
    return mime_type, b"".join(pieces)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.none() | st.text() | st.just(_FIRST_BOUNDARY), PARTS)
def test_any_parts_round_trip_and_the_email_parser_agrees(state, parts):
    mime_type, data = write(state, parts)
    assert (mime_type, data) == write(state, dict(reversed(parts.items())))
    contents = payload.read_contents(mime_type, data)
    assert (contents.state, contents.parts) == (state, parts)

    parser = email.parser.BytesParser(policy=email.policy.HTTP)
    message = parser.parsebytes(f"Content-Type: {mime_type}\r\n\r\n".encode() + data)
    first, *other_parts = message.iter_parts()
    assert not message.defects
    assert json.loads(first.get_payload(decode=True))["state"] == state
    assert [
        (
            part.get_param("name", header="Content-Disposition"),
            part.get_content_type(),
            part.get_payload(decode=True),
        )
        for part in other_parts
    ] == [(f"part:{name}", parts[name].content_type, parts[name].data) for name in sorted(parts)]


def test_the_exact_bytes():
    mime_type, data = write(None, {"a": SnapshotPart(b"")})
    assert mime_type == f"multipart/mixed; boundary={_FIRST_BOUNDARY}"
    assert data.replace(BOUNDARY, b"B") == (
        b'--B\r\nContent-Disposition: attachment; name="state"\r\nContent-Type: application/json\r\n\r\n'
        b'{"version":1,"principal":{"tag":"anonymous"},"state":null}\r\n'
        b'--B\r\nContent-Disposition: attachment; name="part:a"\r\n'
        b"Content-Type: application/octet-stream\r\n\r\n"
        b"\r\n--B--\r\n"
    )


@pytest.mark.parametrize("name", ["", ".a", "-a", "a b", "a:b", "é", "a\n", 'a"'])
def test_bad_part_names(name):
    with pytest.raises(SnapshotError, match="not a part name"):
        MultipartSnapshot(None, {name: SnapshotPart(b"")})


@pytest.mark.parametrize("text", ["text", "text/plain; charset=utf-8", "a/b/c", "é/x", "a/b\n", " a/b"])
def test_bad_content_types(text):
    with pytest.raises(SnapshotError, match="not a content type"):
        SnapshotPart(b"", text)


def test_require_part_checks_presence_and_type():
    snapshot = MultipartSnapshot(None, {"a": SnapshotPart(memoryview(b"x"), "text/plain")})
    assert snapshot.require_part("a", "TEXT/plain") == b"x"
    with pytest.raises(SnapshotError, match="no part 'A'"):
        snapshot.require_part("A", "text/plain")
    with pytest.raises(SnapshotError, match="text/plain, not text/html"):
        snapshot.require_part("a", "text/html")


SOURCE = """
@agent
class A:
    def save_snapshot_parts(self): ...
    @classmethod
    def load_snapshot_parts(cls, snapshot, context): raise LookupError("reached")
"""
MIME_TYPE, GOOD = write(7, {"a": SnapshotPart(b"AAAA", "x/y"), "b": SnapshotPart(b"", "x/y")})


@pytest.fixture
def is_passed_to_loader(tmp_path):
    app = App(tmp_path, SOURCE)

    def attempt(data):
        with pytest.raises((SnapshotError, LookupError)) as caught:
            app.load(MIME_TYPE, "", data)
        return caught.type is LookupError

    assert attempt(GOOD)
    return attempt


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\r\n", b"\n"),
        (b"x/y\r\n", b"x/y\r\nX-Other: 1\r\n"),
        (b"x/y\r\n", b"x/y\r\nContent-Type: x/y\r\n"),
        (b"Content-Type: x/y\r\n", b""),
        (b"x/y", b"x/y; charset=utf-8"),
        (b"part:b", b"part:a"),
        (b"part:b", b"state"),
        (b"part:b", b"file:b"),
        (b"part:b", b"db:b"),
        (b"part:b", b"part:.b"),
        (b'name="state"', b'name="part:state"'),
        (b"application/json", b"text/plain"),
        (b'"version":1', b'"version":2'),
        (b'"version":1', b'"version":true'),
        (b'"version":1', b'"version":1,"version":1'),
        (b',"state":7', b""),
        (b'"state":7', b'"state":7,"extra":1'),
        (b'"state":7', b'"state":NaN'),
        (b'"state":7', b'"state":7,"fileDatabases":[]'),
        (b'"anonymous"', b'"token"'),
        (b'"anonymous"', b'"anonymous","val":{}'),
        (b"AAAA", BOUNDARY),
    ],
)
def test_s15_structural_corruption_is_refused(is_passed_to_loader, old, new):
    assert old in GOOD
    assert not is_passed_to_loader(GOOD.replace(old, new))


def test_s15_every_truncation_and_extension_is_refused(is_passed_to_loader):
    assert not any(is_passed_to_loader(GOOD[:end]) or is_passed_to_loader(GOOD[end + 1 :]) for end in range(len(GOOD)))
    assert not any(map(is_passed_to_loader, [GOOD + b"\r\n", b"\r\n" + GOOD, GOOD + GOOD]))


def test_s15_a_changed_byte_passes_only_where_it_encodes_other_valid_data(is_passed_to_loader):
    """The format has no checksum: the oplog provides one."""
    passed = bytes(
        GOOD[at] for at in range(len(GOOD)) if is_passed_to_loader(GOOD[:at] + bytes([GOOD[at] ^ 1]) + GOOD[at + 1 :])
    )
    # The state, a content type, a body, the boundary after it (the two parts become one), a name and a type.
    assert passed == b"7" + b"xy" + b"AAAA" + BOUNDARY + b"b" + b"xy"
