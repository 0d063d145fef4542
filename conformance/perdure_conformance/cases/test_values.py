"""Values keep their value and type as arguments, results and state."""

import json

import pytest

from perdure_conformance.world import GUESTS

pytestmark = pytest.mark.rule("O16")


async def test_every_type_survives_as_a_result_an_argument_and_state(world):
    await world.deploy("state")
    sample = await world.agent("Values").sample()
    await world.agent("Values").keep(sample)
    await world.wait_until_idle()
    await world.crash()
    kept, original = await world.agent("Values").shown()
    assert kept == original
    assert (await world.admin.get(world.id("Values")))["recovery"]["replayed"] == 0
    assert (await world.admin.state(world.id("Values")))["kept"] == sample


async def test_an_int_may_have_more_digits_than_python_prints_by_default(world):
    await world.deploy("state")
    big = 7**9000
    assert await world.agent("Values").square(big) == big**2
    await world.wait_until_idle()
    await world.crash()
    assert await world.agent("Values").square() == big**4
    assert await world.admin.verify(world.id("Values")) == []


def test_edge_case_numbers_pass_through_the_command_line_exactly(perdure):
    calls = [f'Values("a").echo({2**53 + 1}, "NaN", "1.10")', f'Values("a").echo({2**64}, -0.0)']
    printed = perdure("run", GUESTS / "state", *calls).stdout
    assert printed == '[9007199254740993,"NaN","1.10"]\n[18446744073709551616,-0.0,"0"]\n'
    assert "exact" in perdure("call", 'Values("a").echo(exact=1.10)', status=2).stderr
    for line in perdure("agent", "oplog", 'Values("a")', "--json").stdout.splitlines():
        json.loads(line, parse_constant=pytest.fail)
    # It replays both calls, so nan is no divergence.
    perdure("agent", "verify", 'Values("a")')
