"""Crashes change neither results nor outside effects."""

import pytest

from perdure_conformance.campaign import Campaign
from perdure_conformance.scenarios import SCENARIOS, Run, deploy_revisions

ALSO_CHECKS = {
    "concurrent": ["D10"],
    "operations": ["D4", "D5"],
    "snapshots": ["S8", "F3"],
    "queue": ["O2", "O10"],
    "blobs": ["S17"],
    "trap": ["O11", "O13"],
    "updates": ["U6"],
    "history": ["U8"],
}


@pytest.mark.rule("O4", "O5", "O6", "O8")
@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=pytest.mark.rule(*ALSO_CHECKS.get(name, []))) for name in SCENARIOS]
)
async def test_a_crash_before_or_after_any_commit_changes_nothing(world, server, scenario):
    revisions = await deploy_revisions(world)
    async for point in world.each_crash():
        run = Run(scenario, server.url, revisions, world.name)
        await world.retry_across_crashes(lambda run=run: run.finish(world))
        if point is None:
            clean = run.collect_observations(server.requests, 0)
        else:
            assert run.collect_observations(server.requests, 1) == clean, point
    assert world.faults.crashes >= 4


@pytest.mark.rule("O4", "O5", "O6", "O12")
async def test_crashes_in_quick_succession_change_nothing(world, server):
    campaign = Campaign(world, server, seed=1)
    await campaign.run_baselines()
    assert (await campaign.inject_crashes(60)).crashes >= 60


@pytest.mark.rule("O4", "O5", "O6", "O12")
async def test_sigkill_at_seeded_moments_changes_nothing(world, server):
    campaign = Campaign(world, server, seed=1)
    await campaign.run_baselines()
    assert (await campaign.kill(8)).crashes >= 8
