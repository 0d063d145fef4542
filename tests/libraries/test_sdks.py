"""What is specific to one library: retries and keys, signatures, clients in fields, and TLS contexts."""

import pytest

from perdure_conformance.peers import create_certificates
from perdure_host import PerdureError
from support.vendors import SECRETS, create_json_reply, derive_signing_keys

pytestmark = pytest.mark.xdist_group("libraries")


async def test_stripe_retries_with_its_own_key_through_a_crash_at_each_commit(world, deploy_app, vendors):
    await deploy_app("sdks.py")
    vendor = vendors["http"]
    async for _ in world.each_crash():
        charge_count, request_count = len(vendor.charges), len(vendor.requests)
        # The charge succeeds, but its reply is lost.
        vendor.charge_failures = [None]
        charge = await world.retry_across_crashes(lambda: world.agent("Caller").call.with_key("key")("stripe", "http"))
        assert charge == [500]
        assert len(vendor.charges) == charge_count + 1
        assert len(vendor.requests) >= request_count + 2


async def test_an_sdk_retries_a_failed_status_and_then_raises_its_own_error(world, deploy_app, vendors):
    await deploy_app("sdks.py")
    vendor, request_count = vendors["http"], len(vendors["http"].requests)
    vendor.routes["/chat/completions"] = lambda request: create_json_reply({}, 429, **{"Retry-After-Ms": 1})
    try:
        with pytest.raises(PerdureError, match="RateLimitError"):
            await world.agent("Caller").call("openai", "http")
    finally:
        vendor.routes.clear()
    assert len({request.key for request in vendor.requests[request_count:]}) == 3


async def test_boto3_uploads_parts_and_no_signing_key_is_stored(world, deploy_app, vendors, data_directory):
    await deploy_app("sdks.py")
    for scheme, vendor in vendors.items():
        assert await world.agent("Probe").upload_parts(scheme)
        assert any("partNumber=2" in request.path for request in vendor.requests)
    scope = vendor.requests[-1].headers["Authorization"].partition("/")[2].partition(",")[0]
    oplog = str(await world.oplog(world.id("Probe")))
    assert vendor.requests[-1].headers["Authorization"].rpartition("=")[2] in oplog
    assert not any(key.hex() in oplog for key in derive_signing_keys(scope))
    assert not any(value in oplog for value in SECRETS.values())

    with pytest.raises(PerdureError, match="aws_session_token cannot be a secret"):
        await world.agent("Probe").sign_with_secret_token()
    assert await world.agent("Probe").get_stripe_telemetry_default() is False


async def test_a_client_in_a_field_is_restored_from_a_snapshot(world, deploy_app, vendors):
    await deploy_app("sdks.py")
    agent, agent_id = world.agent("ClientFields"), world.id("ClientFields")
    for _ in range(2):
        assert await agent.call() == ["Paris", "Paris", 5]
        assert vendors["https"].seen("/chat/completions")[-1].headers["X-Name"] == world.name
        await world.wait_until_idle()
        await world.admin.crash(agent_id)
    assert await world.oplog(agent_id, "snapshot-skipped") == []
    assert await world.admin.verify(agent_id) == []
    await agent.call()
    assert (await world.admin.get(agent_id))["recovery"]["snapshot"] is not None

    for method, reason in [
        ("change_field", "this OpenAI was changed after it was created"),
        ("change_global", "OPENAI has changed"),
        ("use_custom_transport", "http_client"),
    ]:
        await getattr(world.agent("ClientFields", method), method)()
        await world.wait_until_idle()
        assert reason in (await world.admin.get(world.id("ClientFields", method)))["snapshots"]["skipped"]


async def test_an_ssl_context_names_authorities_and_cannot_turn_verification_off(
    world, deploy_app, certificates, tmp_path
):
    await deploy_app("sdks.py")
    fetch = world.agent("Probe").fetch_with_context
    other_authority = create_certificates(tmp_path / "other")[0].read_text()
    for library in ("httpx2", "urllib3", "urllib"):
        # The request has no API key, so 401 shows that it arrived.
        assert await fetch(library, None) == await fetch(library, certificates[0].read_text()) == 401
        with pytest.raises(PerdureError, match="certificate"):
            await fetch(library, other_authority)
        with pytest.raises(PerdureError, match="minimum_version"):
            await fetch(library, None, True)


async def test_the_agents_sdk_exports_a_trace_when_it_ends(world, deploy_app):
    await deploy_app("frameworks.py")
    assert await world.agent("Probe").export_trace() == ["workflow"]
