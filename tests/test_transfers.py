"""Agents move money between each other while their host is killed."""

import asyncio
import contextlib
import multiprocessing
import random
import signal
import time

from perdure_conformance.waiting import TIMEOUT_SECONDS
from perdure_conformance.world import GUESTS
from perdure_host import Host
from support import bank, crash_target

KILLS = 200


async def test_each_transfer_happens_once_through_200_kills(data):
    async with Host(data) as host:
        await host.deploy(GUESTS / "teamwork")
    # Each process to kill is a fork of one process that has imported the host, which saves most of its start-up.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["perdure_host.api.host", "perdure_conformance.waiting", "pytest"])
    rng, made, unacknowledged, cut_short = random.Random(4), [], [], 0
    for kill in range(KILLS):
        batch = bank.generate_transfers(kill, max(1, 4 - len(unacknowledged)))
        made += batch
        unacknowledged += batch
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=crash_target.make_transfers, args=(data, unacknowledged, writer))
        with reader, writer:
            process.start()
            writer.close()
            assert reader.poll(TIMEOUT_SECONDS)
            time.sleep(rng.uniform(0, 0.06))
            process.kill()
            process.join()
            assert process.exitcode == -signal.SIGKILL
            with contextlib.suppress(EOFError):
                while done := reader.recv():
                    unacknowledged = [transfer for transfer in unacknowledged if transfer.id != done]
        async with Host(data, read_only=True) as host:
            cut_short += bool(await host.admin.agents(status="running"))
    assert cut_short >= 10, "the kills must land in the middle of work"
    async with Host(data) as host:
        await asyncio.gather(*(transfer.call(host) for transfer in unacknowledged))
        await bank.audit_accounts(host, made)
