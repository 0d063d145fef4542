"""A quick, seeded run of the checks that `tests/fuzz.py` runs for long."""

import random

import pytest

from support.parsers import PARSERS

#: Inputs that once broke a parser.
FOUND = {
    "a policy that overflows the parser's stack": ("retries", b"~" * 100_000 + b"1"),
    "a policy about which Python warns": ("retries", b"periodic(1if 1else 2)"),
    "an entry that contains itself": ("entries", bytes.fromhex("d81c 82 d81d00 da00013880 416b")),
}


@pytest.mark.parametrize("name", PARSERS)
def test_changed_examples_are_read_faithfully_or_refused(name):
    check, examples = PARSERS[name]
    assert [example for example in examples if not check(example)] == []
    chance, taken = random.Random(1), set()
    for _ in range(500):
        data = bytearray(chance.choice(examples))
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 8])] = chance.randbytes(chance.randrange(2))
        taken.add(check(bytes(data)))
    assert taken == {True, False}


@pytest.mark.parametrize(("name", "data"), FOUND.values(), ids=FOUND)
def test_regression_inputs_are_refused_without_a_crash(name, data, recwarn):
    assert not PARSERS[name].check(data)
    assert not recwarn.list
