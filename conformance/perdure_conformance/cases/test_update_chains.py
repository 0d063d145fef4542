"""Seeded mixtures of calls, updates, reverts, forks and crashes, checked against a list."""

import asyncio
import random
import uuid

import pytest

from perdure_conformance.faults import CrashPoint

STEPS = 30


class Scenario:
    """The agent has a snapshot after each call, and a file that an update must carry along."""

    def __init__(self, world, revisions, seed):
        self.world, self.revisions, self.random = world, revisions, random.Random(seed)
        self.id = f'Notes("{world.name}", "/notes.db")'
        self.texts = []
        #: What the agent held at the end of each step, by the index of its last entry then.
        self.past = {}

    def notes(self):
        return self.world.agent("Notes", self.world.name, "/notes.db")

    async def add(self):
        text = self.random.randbytes(self.random.choice([4, 4000])).hex()
        self.texts = [*self.texts, text]
        assert (await self.world.retry_across_crashes(lambda: self.notes().add.with_key(text[:8])(text)))[
            0
        ] == self.texts

    async def update(self):
        to, mode = self.random.choice(self.revisions), self.random.choice(["auto", "manual"])
        result = await self.world.retry_across_crashes(lambda: self.world.admin.update(self.id, to, mode))
        assert result["status"] in ("succeeded", "unchanged"), result

    async def update_among_calls(self):
        to, mode = self.random.choice(self.revisions), self.random.choice(["auto", "manual"])
        texts = [self.random.randbytes(4).hex() for _ in range(3)]
        for text in texts:
            await self.world.retry_across_crashes(lambda: self.notes().add.with_key(text).send(text))  # noqa: B023
        admin = lambda: self.world.admin  # noqa: E731
        result, problems = await self.world.retry_across_crashes(
            lambda: asyncio.gather(admin().update(self.id, to, mode), admin().verify(self.id))
        )
        assert result["status"] != "failed" and problems == []
        self.texts = [*self.texts, *texts]
        await self.add()

    async def revert(self):
        index = self.random.choice(list(self.past))
        await self.world.retry_across_crashes(lambda: self.world.admin.revert(self.id, to=index))
        self.texts = self.past[index]

    async def fork(self):
        self.world.faults.point = None
        index, phantom = self.random.choice(list(self.past)), uuid.UUID(int=self.random.getrandbits(128))
        await self.world.admin.fork(self.id, index, str(phantom))
        assert (await self.notes()[phantom].add("forked"))[0] == [*self.past[index], "forked"]

    async def run(self):
        world, faults = self.world, self.world.faults
        await self.add()
        for _ in range(STEPS):
            await world.retry_across_crashes(world.wait_until_idle)
            self.past[(await world.retry_across_crashes(lambda: world.admin.get(self.id)))["entries"]] = self.texts
            faults.point = None
            if faults.dead.is_set() or self.random.random() < 0.2:
                await world.crash()
            faults.point = CrashPoint(faults.commits + self.random.randint(1, 8), self.random.random() < 0.5)
            await self.random.choice(
                [self.add, self.add, self.update, self.update_among_calls, self.revert, self.fork]
            )()
        await self.add()
        assert await world.retry_across_crashes(lambda: world.admin.verify(self.id)) == []
        faults.point = None


@pytest.mark.rule("U6", "U8", "S17")
@pytest.mark.parametrize("seed", range(2))
async def test_any_chain_of_updates_and_reverts_keeps_the_state(world, seed):
    revisions = [await world.deploy("state", env={"CASE": f"{world.name}-{number}"}) for number in range(3)]
    await Scenario(world, revisions, seed).run()
