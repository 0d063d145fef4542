"""Every function that the table classes as a write or as remote, called from both snapshot hooks."""

import json
import re

import pytest

from perdure_host.capabilities import TABLE

NAMES = [
    re.sub(r".*/(.*)@.*#", r"\1.", name)
    for name, call in TABLE.items()
    if call.kind in ("read-remote", "write-local", "write-remote")
]
# These only close or rewind what a refused call would have opened, so they have nothing to act on.
CLOSING = {"calls.cancel", "operations.end", "operations.end-for-replay", "operations.abandon", "agents.rewind-items"}


@pytest.mark.rule("S4", "S5", "O3")
async def test_every_write_and_every_outgoing_call_is_refused_in_both_hooks(world, server):
    await world.deploy("effects")
    assert {"http.start", "websocket.send", "agents.invoke", "oplog.commit"} < set(NAMES)
    await world.agent("Meddler", server.url, NAMES).report()
    await world.wait_until_idle()
    await world.crash()
    saving, loading = await world.agent("Meddler", server.url, NAMES).report()
    for refusals, hook in ((saving, "saved"), (loading, "loaded")):
        assert {name for name in NAMES if f"read-only while a snapshot is {hook}" not in refusals[name]} == CLOSING
    kinds = {entry["kind"] for entry in await world.oplog(f'Meddler("{server.url}", {json.dumps(NAMES)})')}
    assert not kinds & {"start", "end", "operation-end", "rewound"} and not server.requests
