"""Each library in docs/libraries.md gives the same results, and repeats no request, through every kind of recovery."""

import asyncio
import re
import signal
from pathlib import Path

import pytest
import xxhash

from perdure_conformance.server_process import ServerProcess
from perdure_conformance.waiting import wait_until_async
from support.vendors import CITY

pytestmark = pytest.mark.xdist_group("libraries")

#: By app and scenario, the result of one call.
EXPECTED_RESULTS = {
    "sdks.py": {
        "pydantic": [CITY, ["string_pattern_mismatch", "int_parsing"]],
        "msgspec": [CITY, xxhash.xxh3_128_hexdigest(b"a" * 500)],
        "jsonschema": ["'Paris' is too long"],
        "requests": CITY,
        "httpx2": CITY,
        "httpx2_async": CITY,
        "anyio_async": [CITY, True],
        "executor": [CITY, CITY],
        "openai": ["Paris"] * 3,
        "openai_async": ["Paris"] * 2,
        "anthropic": ["Paris"] * 2,
        "anthropic_async": "Paris",
        "stripe": 500,
        "stripe_async": 500,
        "boto3": True,
    },
    "pydantic_agents.py": {
        "pydantic_ai": "5000 people",
        "pydantic_ai_async": "5000 people",
    },
    "frameworks.py": {
        "agents_sdk": "5000 people",
        "agents_sdk_async": "5000 people",
        "langchain": ["Paris"] * 2,
        "langchain_async": "Paris",
    },
}
for_each_app = pytest.mark.parametrize("app", EXPECTED_RESULTS)


def get_method_name(scenario):
    return "call_async" if scenario.endswith("_async") else "call"


def get_method(world, scenario):
    return getattr(world.agent("Caller", scenario), get_method_name(scenario))


def count_requests(vendors):
    return sum(len(server.requests) for server in vendors.values())


@for_each_app
async def test_a_snapshot_restores_an_evicted_agent_and_replay_skips_its_body(world, deploy_app, vendors, app):
    await deploy_app(app)
    for scenario, expected in EXPECTED_RESULTS[app].items():
        await get_method(world, scenario)(scenario, "http")
        await get_method(world, scenario)(scenario, "https")
        await world.wait_until_idle()
        assert await world.agent("Caller", scenario).call_after_body(scenario) == [expected] * 4, scenario

    # Each agent now loads its snapshot, skips the body, and replays a call that a warm instance recorded.
    await world.start(max_resident=0)
    request_count = count_requests(vendors)
    for scenario, expected in EXPECTED_RESULTS[app].items():
        agent_id = world.id("Caller", scenario)
        (snapshot,) = await world.oplog(agent_id, "snapshot")
        (body_end,) = await world.oplog(agent_id, "operation-end")
        assert body_end["outcome"]["result"] == expected, scenario
        assert await world.admin.verify(agent_id) == [], scenario
        assert count_requests(vendors) == request_count, scenario

        assert await get_method(world, scenario)(scenario, "https") == [expected] * 5, scenario
        assert (await world.admin.get(agent_id))["recovery"]["snapshot"] == snapshot["index"], scenario
        await world.wait_until_idle()
        assert await get_method(world, scenario)(scenario, "http") == [expected] * 6, scenario
        assert await world.oplog(agent_id, "snapshot-skipped") == [], scenario
        request_count = count_requests(vendors)


@for_each_app
async def test_a_call_resumes_after_a_kill_during_its_request(world, deploy_app, vendors, perdure, certificates, app):
    await deploy_app(app)
    await world.stop()
    vendor, scenarios = vendors["https"], EXPECTED_RESULTS[app]
    charge_count = len(vendor.charges)
    server = ServerProcess(perdure, SSL_CERT_FILE=str(certificates[0]))
    vendor.is_responding.clear()
    try:
        for scenario in scenarios:
            request_count = len(vendor.requests)
            path, arguments = f"/send/Caller/{scenario}/{get_method_name(scenario)}", {"scenario": scenario}
            assert server.post(path, arguments | {"scheme": "https"}).status == 202
            await wait_until_async(lambda request_count=request_count: len(vendor.requests) > request_count)
        server.stop(signal.SIGKILL)
    finally:
        vendor.is_responding.set()

    await world.start()
    for scenario, expected in scenarios.items():
        assert await get_method(world, scenario)(scenario, "http") == [expected] * 2, scenario
    assert len(vendor.charges) - charge_count == sum(scenario.startswith("stripe") for scenario in scenarios)


@for_each_app
async def test_an_automatic_update_replays_the_requests(world, deploy_app, vendors, app_directory, app):
    await deploy_app(app)
    scenarios = EXPECTED_RESULTS[app]
    await asyncio.gather(*(world.agent("Caller", scenario).call_after_body(scenario) for scenario in scenarios))

    if app == "sdks.py":
        # A new build has other tags on its secrets' placeholders. One app suffices, since the frameworks use the SDKs.
        (app_directory / "sdks_next.py").write_text((app_directory / app).read_text())
        revision = await deploy_app("sdks_next.py")
    else:
        revision = await deploy_app(app, RELEASE="2")
    request_count = count_requests(vendors)
    for scenario in scenarios:
        result = await world.admin.update(world.id("Caller", scenario), revision, "auto")
        assert result["status"] == "succeeded", (scenario, result)
    assert count_requests(vendors) == request_count
    for scenario, expected in scenarios.items():
        assert await get_method(world, scenario)(scenario, "https") == [expected] * 3, scenario


def test_the_compatibility_table_lists_only_tested_libraries():
    page = (Path(__file__).parents[2] / "docs" / "libraries.md").read_text()
    table = page.partition("## Libraries that run in an agent")[2].partition("\n## ")[0]
    listed = {name for row in re.findall(r"^\| (`.*?) \|", table, re.M) for name in re.findall(r"`(.*?)`", row)}
    aliases = {"agents_sdk": "openai-agents", "langchain": "langchain-core", "pydantic_ai": "pydantic-ai"}
    scenarios = {name.removesuffix("_async") for results in EXPECTED_RESULTS.values() for name in results}
    assert listed == {aliases.get(name, name) for name in scenarios - {"executor"}} | {"xxhash"}
