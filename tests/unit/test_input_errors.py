"""Input as other programs write it is accepted, or the error names its cause."""

import json
from datetime import UTC, datetime, time, timedelta

import pytest

from perdure import DefinitionError, codec
from support.native import App


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        *(
            (datetime, text, datetime.fromisoformat(text))
            for text in ("2030-01-31T09:30:00.1234567+01:00", "2030-01-31T09:30:00.999999999Z", "20300131T093000Z")
        ),
        (datetime, "2030-01-31t09:30:00z", datetime(2030, 1, 31, 9, 30, tzinfo=UTC)),
        (datetime, "2030-01-31T09:30:00.1234567Z[UTC]", datetime(2030, 1, 31, 9, 30, 0, 123456, UTC)),
        (time, "09:30:00.1234567", time(9, 30, 0, 123456)),
        (timedelta, "PT1.123456789S", timedelta(seconds=1, microseconds=123456)),
    ],
)
def test_times_as_other_languages_write_them(annotation, text, expected):
    assert codec.get_codec(annotation).decode(text) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_json_in_another_unicode_encoding_is_named(encoding):
    with pytest.raises(codec.CodecError, match=f"encoded as {encoding.upper()}; encode it as UTF-8"):
        codec.loads(json.dumps({"by": 2}).encode(encoding))


def test_json_that_is_not_utf_8_names_the_byte():
    with pytest.raises(codec.CodecError, match="byte 0xe9 at offset 4 is not UTF-8"):
        codec.loads('"café"'.encode("latin-1"))


AGENT = "@agent\nclass A:\n    {}\n    def __init__(self) -> None: ...\n"
USES_OF_SEQUENCE = {
    "parameter": AGENT.format("def total(self, items: Sequence[int]) -> int: ..."),
    "result": AGENT.format("def items(self) -> Sequence[int]: ..."),
    "field": AGENT.format("items: Sequence[int] = ()").replace("@agent", "@agent(snapshot='every(1)')"),
    "record": "@dataclasses.dataclass\nclass R:\n    items: Sequence[int]\n" + AGENT.format("def get(self) -> R: ..."),
}


@pytest.mark.parametrize("use", USES_OF_SEQUENCE)
def test_a_name_imported_only_for_the_type_checker_gets_advice(tmp_path, use):
    imports = "\nfrom typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from collections.abc import Sequence\n"
    with pytest.raises(DefinitionError, match="move any such import out of `if TYPE_CHECKING:`"):
        App(tmp_path, imports + USES_OF_SEQUENCE[use])
