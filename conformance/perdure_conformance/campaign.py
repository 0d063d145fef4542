"""Runs the scenarios under many crashes at seeded moments, and compares each run with a clean one.

python -m perdure_conformance.campaign --crashes 10000 --kills 500
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import click

from .faults import CrashPoint
from .scenarios import SCENARIOS, Observed, Run, deploy_revisions
from .server import Server
from .waiting import TIMEOUT_SECONDS
from .world import HostFixture

#: Scenarios that run at once, so that commits hold the entries of several agents.
_CLIENTS = 3
# Some intervals between crashes must be long enough for a whole custom operation.
_MEAN_COMMITS_BETWEEN_CRASHES = 3
_KILL_WITHIN_SECONDS = 0.04
_SHARE_OF_KILLS_AT_START = 0.1


@dataclass
class Totals:
    crashes: int = 0
    runs: int = 0
    steps: int = 0
    effects: int = 0
    repeats: int = 0

    def __str__(self) -> str:
        return (
            f"{self.runs:,} runs, {self.steps:,} acknowledged steps and {self.effects:,} effects, none lost or "
            f"doubled; {self.repeats:,} requests were repeated under their own key"
        )


class Campaign:
    def __init__(self, world: HostFixture, server: Server, seed: int) -> None:
        self._world = world
        self._server = server
        self._random = random.Random(seed)
        self._clean: dict[str, Observed] = {}
        self._revisions = 0, 0

    async def run_baselines(self) -> None:
        """Makes the clean runs."""
        self._revisions = await deploy_revisions(self._world)
        for scenario in SCENARIOS:
            run = Run(scenario, self._server.url, self._revisions)
            await run.finish(self._world)
            self._clean[scenario] = run.collect_observations(self._server.requests, 0)

    def _iterate_batches(self, totals: Totals, crashes: int) -> Iterator[list[Run]]:
        """Yields runs until there have been `crashes` crashes, and verifies them afterwards."""
        while (before := totals.crashes) < crashes:
            self._server.requests.clear()
            names = self._random.sample(list(SCENARIOS), _CLIENTS)
            yield (runs := [Run(name, self._server.url, self._revisions) for name in names])
            for run in runs:
                observed, clean = (
                    run.collect_observations(self._server.requests, totals.crashes - before),
                    self._clean[run.scenario],
                )
                assert observed == clean, f"{run.scenario} as {run.name} gave {observed}, and a clean run {clean}"
                effects = sum(observed.effects.values())
                totals.runs += 1
                totals.steps += len(run.results)
                totals.effects += effects
                totals.repeats += sum(run.name in request.path for request in self._server.requests) - effects

    async def inject_crashes(self, crashes: int) -> Totals:
        """Crashes the host in this process, just before or just after a commit."""
        world, faults, totals = self._world, self._world.faults, Totals()
        before = faults.crashes

        async def attempt(runs: list[Run]) -> None:
            commit = faults.commits + 1 + int(self._random.expovariate(1 / _MEAN_COMMITS_BETWEEN_CRASHES))
            faults.point = CrashPoint(commit, after=self._random.random() < 0.5)
            for error in await asyncio.gather(*(run.finish(world) for run in runs), return_exceptions=True):
                if error:
                    raise error

        for runs in self._iterate_batches(totals, crashes):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await world.retry_across_crashes(lambda runs=runs: attempt(runs))  # type: ignore[misc]
            totals.crashes = faults.crashes - before
        faults.point = None
        return totals

    async def kill(self, kills: int) -> Totals:
        """Runs the host in other processes, and sends each SIGKILL while it has work left."""
        await self._world.stop()
        totals = Totals()
        for runs in self._iterate_batches(totals, kills):
            deadline = time.monotonic() + TIMEOUT_SECONDS
            # Later hosts live longer, so that the runs end on a slow machine too.
            for attempt in itertools.count():
                self._kill_one(runs, _KILL_WITHIN_SECONDS * (1 + attempt / 5))
                if all(run.done for run in runs):
                    break
                totals.crashes += 1
                assert time.monotonic() < deadline, f"these runs do not end: {runs}"
        return totals

    def _kill_one(self, runs: list[Run], within_seconds: float) -> None:
        # Each host is forked from a process that has imported everything and started nothing.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["click", "perdure_conformance.scenarios", "perdure_host.net.pool"])
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve_runs, args=(self._world.settings, runs, theirs))
        process.start()
        theirs.close()
        with ours, contextlib.suppress(EOFError, ConnectionError):
            try:
                if self._random.random() > _SHARE_OF_KILLS_AT_START:
                    ours.poll(TIMEOUT_SECONDS)
                time.sleep(self._random.uniform(0, within_seconds))
            finally:
                process.kill()
                process.join()
            while True:
                if acknowledged := ours.recv():
                    runs[acknowledged[0]].results.append(acknowledged[1])
        assert process.exitcode == -signal.SIGKILL, "a host ended by itself; its traceback is above"
        process.close()


def _serve_runs(settings: dict[str, Any], runs: list[Run], parent: Connection) -> None:
    """Continues the runs, and reports readiness and then each result."""

    async def finish(world: HostFixture, position: int, run: Run) -> None:
        while not run.done:
            await run.step(world)
            parent.send((position, run.results[-1]))

    async def serve() -> None:
        world = HostFixture(settings)
        await world.start()
        catalog = world.host.runtime.catalog
        await catalog.load_component(catalog.get(runs[0].revisions[1]))
        parent.send(None)
        await asyncio.gather(*(finish(world, *numbered) for numbered in enumerate(runs)))
        await asyncio.sleep(TIMEOUT_SECONDS)

    asyncio.run(serve())


@click.command(help="Crash a host again and again, and check that nothing is lost or doubled.")
@click.option("--crashes", default=10_000, show_default=True, help="Crashes to inject at commits.")
@click.option("--kills", default=500, show_default=True, help="Processes to end with SIGKILL.")
@click.option("--seed", default=1, show_default=True)
def main(crashes: int, kills: int, seed: int) -> None:
    async def run(world: HostFixture, server: Server) -> None:
        campaign = Campaign(world, server, seed)
        await campaign.run_baselines()
        for what, part, count in (
            ("injected crashes", campaign.inject_crashes, crashes),
            ("SIGKILLs", campaign.kill, kills),
        ):
            began = time.monotonic()
            totals = await part(count)
            click.echo(f"{totals.crashes:,} {what} in {time.monotonic() - began:.0f} s: {totals}")

    with tempfile.TemporaryDirectory() as data, Server() as server:
        asyncio.run(run(HostFixture({"data": data, "allow_net": ["127.0.0.1"]}), server))


if __name__ == "__main__":
    main()
