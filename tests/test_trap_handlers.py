"""A guest's trap does not end a process that has replaced wasmtime's signal handlers."""

import subprocess
import sys

import pytest

from perdure_conformance.world import GUESTS

SCRIPT = """import asyncio, faulthandler, sys
from perdure_host import Host, PerdureError

async def main(data, app, before, after):
    exec(before)
    async with Host(data) as host:
        await host.deploy(app)
        for how in "abort", "stack":
            await host.agent("Glutton", how).produced()
            exec(after)
            try:
                await host.agent("Glutton", how).trap(how)
            except PerdureError as error:
                print(error.code)

asyncio.run(main(*sys.argv[1:]))"""
ENABLE, DISABLE = "faulthandler.enable();", "faulthandler.disable();"


@pytest.mark.parametrize(("before", "after"), [("", ENABLE), (ENABLE, DISABLE), (ENABLE, DISABLE + ENABLE)])
def test_a_trap_fails_only_the_agent_when_faulthandler_is_toggled(data, before, after):
    command = [sys.executable, "-c", SCRIPT, data, GUESTS / "core", before, after]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, ["agent-failed"] * 2), result.stderr
    assert "Fatal Python error" not in result.stderr
