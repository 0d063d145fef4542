"""Agents whose stored data holds an earlier SDK's error messages and class names update to the present SDK."""

import json
from pathlib import Path

import pytest

from perdure_host import Host, InvalidRequest, InvocationError
from perdure_host.api.development import deploy_for_development
from support import FIXTURES
from support.releases import FORMAT_COMMITS, Release

APP = FIXTURES / "stored/sdk_errors_app.py"


def write_agents(release_directory, data):
    release = Release(FORMAT_COMMITS[1], release_directory)
    process = release.start_python(APP.with_name("sdk_errors_writer.py"), data)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    report = json.loads(stdout)
    assert Path(report["sdk"]).is_relative_to(release_directory)
    assert report["failed"].keys() == report["caught"].keys()
    return report


async def test_recorded_sdk_errors_and_class_names_survive_an_update(data, tmp_path):
    report = write_agents(tmp_path / "release", data)
    async with Host(data) as host:
        assert (await deploy_for_development(host, APP))["revision"] == 2
        for agent_id, mode in ("Failing()", "auto"), ("Peer()", "auto"), ("Pickled()", "manual"):
            result = await host.admin.update(agent_id, mode=mode)
            assert result["status"] == "succeeded", result

    async with Host(data) as host:
        failing = host.agent("Failing")
        for name, expected in report["caught"].items():
            assert await failing.catch(name) == expected
            with pytest.raises(InvocationError) as raised:
                await failing.fail(name)
            assert [raised.value.type, raised.value.message] == report["failed"][name]
        assert await host.agent("Pickled").read() == report["pickled"]
        # A promise whose stored type could not be resolved would accept any value.
        for promise_id, value in zip(report["promises"], ('{"tag": "anonymous"}', "[]"), strict=True):
            with pytest.raises(InvalidRequest):
                await host.admin.complete_promise(promise_id, "1")
            assert await host.admin.complete_promise(promise_id, value)
