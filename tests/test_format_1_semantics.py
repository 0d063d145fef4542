"""Histories of format 1 replay under the semantics with which they were recorded."""

import pytest

from perdure_host import Host
from perdure_host.api.development import deploy_for_development
from support.apps import write_files
from support.releases import FORMAT_COMMITS, Release

APP = """
import filecmp, os, struct, time
from pathlib import Path
from perdure import agent

@agent
class Probe:
    def use_files(self) -> list[bool]:
        Path("/a").write_text("100")
        Path("/b").write_text("999")
        try:
            os.close(os.open("/a", os.O_WRONLY | os.O_SYNC))
        except OSError:
            return [filecmp.cmp("/a", "/b"), False]
        return [filecmp.cmp("/a", "/b"), True]

    def read_process_time(self) -> None:
        time.process_time()
        os.times()

@agent
class Float:
    def make_nan(self, number: float) -> str:
        return struct.pack(">d", number * 1e308 - number * 1e308).hex()
"""


@pytest.mark.xdist_group("upgrade")
async def test_old_invocations_keep_their_semantics_and_new_ones_get_the_present(data, tmp_path):
    app = write_files(tmp_path / "app", {"probe.py": APP})
    calls = "Probe().use_files()", "Probe().read_process_time()", "Float().make_nan(10.0)"
    Release(FORMAT_COMMITS[1], tmp_path / "release").run_command("run", app, *calls, PERDURE_DATA=str(data))
    async with Host(data) as host:

        async def get_results(agent_id):
            entries = (await host.admin.find_entries(agent_id, kinds=["finished"]))["entries"]
            return [entry["result"] for entry in entries if entry["call"]]

        assert await get_results("Probe()") == [[True, False], None]
        assert [await host.agent("Float").make_nan(10.0)] * 2 == await get_results("Float()")
        assert await host.agent("Probe").use_files() == [False, True]
        await deploy_for_development(host, app)
        assert (await host.admin.update("Probe()"))["status"] == "succeeded"
        assert await host.agent("Probe").use_files() == [False, True]
