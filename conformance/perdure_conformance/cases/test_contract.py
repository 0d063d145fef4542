"""What the host enforces by itself, shown with components that no SDK has touched."""

import functools
import re

import pytest

from perdure_conformance.components import RAW, write_raw
from perdure_host.capabilities import TABLE
from perdure_host.errors import InvalidComponent

# For a POST, a GET and a custom write.
ALLOWED, REFUSED = [0, 0, 0], [1, 1, 1]


@pytest.fixture
def assemble(tmp_path):
    return functools.partial(write_raw, tmp_path)


async def act_once(world, server, component):
    """Shows that the guest's attempts do take effect in a method. Returns the oplog after its snapshot."""
    await world.deploy(component, env={"url": server.url})
    assert await world.agent("Raw").act() == ALLOWED
    await world.wait_until_idle()
    assert [request.method for request in server.requests] == ["POST", "GET"]
    return await world.oplog(world.id("Raw"))


async def list_new_kinds(world, oplog):
    await world.wait_until_idle()
    return [entry["kind"] for entry in (await world.oplog(world.id("Raw")))[len(oplog) :]]


@pytest.mark.rule("S4")
async def test_a_loader_without_the_sdk_is_refused_and_leaves_no_entry(world, server, assemble):
    before = await act_once(world, server, assemble(RAW))
    await world.crash()
    assert await world.agent("Raw").loaded() == REFUSED
    assert await list_new_kinds(world, before) == ["queued", "invoked", "finished", "snapshot"]
    assert (await world.admin.get(world.id("Raw")))["recovery"] == {"snapshot": before[-1]["index"], "replayed": 0}
    assert len(server.requests) == 2
    assert await world.agent("Raw").act() == ALLOWED
    assert len(server.requests) == 4


@pytest.mark.rule("S4", "U4")
async def test_a_loader_without_the_sdk_is_refused_in_a_manual_update(world, server, assemble):
    before = await act_once(world, server, assemble(RAW))
    target = await world.deploy(assemble(RAW), env={"url": f"{server.url}/next"})
    assert (await world.admin.update(world.id("Raw"), target, "manual"))["status"] == "succeeded"
    assert await list_new_kinds(world, before) == ["update-requested", "snapshot", "updated"]
    assert await world.agent("Raw").loaded() == REFUSED
    assert len(server.requests) == 2


@pytest.mark.rule("S5")
async def test_a_saver_without_the_sdk_is_refused_and_leaves_no_entry(world, server, assemble):
    oplog = await act_once(world, server, assemble(RAW))
    assert [entry["kind"] for entry in oplog[-2:]] == ["finished", "snapshot"]
    assert await world.admin.snapshot(world.id("Raw")) == ("application/octet-stream", b"[1,1,1]")


@pytest.mark.rule("O17")
async def test_the_host_refuses_an_ephemeral_agent_without_the_sdk_that_has_a_policy(world, assemble):
    ephemeral = RAW.replace(r"\"snapshot\":", r"\"ephemeral\": true, \"snapshot\":")
    with pytest.raises(InvalidComponent, match="Raw is ephemeral"):
        await world.deploy(assemble(ephemeral))
    assert await world.deploy(assemble(ephemeral.replace(r"\"kind\": \"every\"", r"\"kind\": \"disabled\"")))


@pytest.mark.rule("O3")
async def test_every_import_of_a_built_guest_is_classified(world):
    revision = await world.deploy("core")
    catalog = world.host.runtime.catalog
    imports = (await catalog.load_component(catalog.get(revision))).program.imports
    assert {"wasi:clocks/wall-clock@0.2#now", "perdure:agent/context@1#config"} < set(imports)
    assert [name for name in imports if name not in TABLE] == []
    assert {TABLE[name].kind for name in imports if name.startswith("wasi:sockets/tcp@")} == {"denied"}


@pytest.mark.rule("O3")
@pytest.mark.parametrize(
    ("declaration", "name"),
    [
        ('"acme:bank/vault@1.0.0" (instance (export "open" (func)))', "acme:bank/vault@1#open"),
        ('"perdure:agent/oplog@1.0.0" (instance (export "seek" (func)))', "perdure:agent/oplog@1#seek"),
        ('"wasi:clocks/wall-clock@0.3.0" (instance (export "now" (func)))', "wasi:clocks/wall-clock@0.3#now"),
        ('"stop-recording" (func)', "stop-recording"),
    ],
)
async def test_an_import_outside_the_table_fails_deployment_by_name(world, assemble, declaration, name):
    before = await world.deploy(assemble(RAW))
    with pytest.raises(InvalidComponent, match=re.escape(name)):
        await world.deploy(assemble(RAW.replace("(component\n", f"(component (import {declaration})\n")))
    assert (await world.admin.revisions())[-1]["revision"] == before
