"""A status checkpoint loads only under the fields and types with which it was stored."""

import zlib

import msgspec
import pytest

from perdure_host.replay.status import Status
from perdure_host.storage import checkpoints
from perdure_host.storage.checkpoints import Notes, decode_checkpoint, describe_type, encode_checkpoint

STATUS = Status(agent_type="Counter", invocations=7, timers=[(5, 6)])


def test_a_checkpoint_round_trips():
    checkpoint = decode_checkpoint(encode_checkpoint(9, STATUS, Notes(replayed=3)))
    assert (checkpoint.index, checkpoint.status, checkpoint.notes) == (9, STATUS, Notes(replayed=3))


def test_a_format_1_checkpoint_gives_only_its_index():
    data = msgspec.msgpack.encode({"index": 9, "status": STATUS, "notes": Notes()})
    checkpoint = decode_checkpoint(zlib.crc32(data).to_bytes(4) + data)
    assert (checkpoint.index, checkpoint.status) == (9, None)


@pytest.mark.parametrize("stored", [b"", bytes(4), "text", encode_checkpoint(9, STATUS, Notes())[:-1]])
def test_a_corrupt_checkpoint_gives_nothing(stored):
    checkpoint = decode_checkpoint(stored)
    assert (checkpoint.index, checkpoint.status) == (0, None)


def test_renaming_a_field_of_status_invalidates_checkpoints(monkeypatch):
    stored = encode_checkpoint(9, STATUS, Notes())
    fields = [(field.name.replace("invocations", "calls"), field.type, 0) for field in msgspec.structs.fields(Status)]
    monkeypatch.setattr(checkpoints, "Status", msgspec.defstruct("Status", fields))
    monkeypatch.setattr(checkpoints, "_compute_version", checkpoints._compute_version.__wrapped__)
    assert decode_checkpoint(stored).status is None


def test_nested_fields_are_part_of_the_version():
    variants = [[("a", int)], [("b", int)], [("a", str)], [("a", int | None)], [("a", int), ("b", int)]]
    outer_types = [msgspec.defstruct("Outer", [("items", list[msgspec.defstruct("Item", v)])]) for v in variants]
    assert len(set(map(describe_type, outer_types))) == len(variants)
