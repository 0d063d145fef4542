"""The Temporal worker. Usage: temporal_app.py ADDRESS."""

import sys
from datetime import timedelta

from temporalio import activity, workflow

with workflow.unsafe.imports_passed_through():
    import probe
    import uvloop
    from temporalio.client import Client
    from temporalio.worker import Worker

TIMEOUT = timedelta(seconds=30)


@activity.defn
async def draw() -> float:
    return probe.draw()


@activity.defn
async def blob(index: int) -> str:
    return probe.blob(index)


# Local activities are Temporal's fastest steps. They reach the disk together, not one by one.
async def draw_many(count: int) -> float:
    return sum([await workflow.execute_local_activity(draw, start_to_close_timeout=TIMEOUT) for _ in range(count)])


@workflow.defn
class Counter:
    @workflow.init
    def __init__(self, value: int) -> None:
        self.value = value

    @workflow.run
    async def run(self, value: int) -> None:
        await workflow.wait_condition(lambda: workflow.info().is_continue_as_new_suggested())
        workflow.continue_as_new(self.value)

    @workflow.update
    def add(self, amount: int) -> int:
        self.value += amount
        return self.value


@workflow.defn
class Steps:
    @workflow.run
    async def run(self, count: int) -> float:
        return await draw_many(count)


@workflow.defn
class Payload:
    @workflow.run
    async def run(self, index: int) -> int:
        text = await workflow.execute_local_activity(blob, index, start_to_close_timeout=TIMEOUT)
        return len(text)


@workflow.defn
class Parked:
    go = False

    @workflow.run
    async def run(self, count: int) -> float:
        probe.mark("entered")
        total = await draw_many(count)
        probe.mark("stepped", total)
        await workflow.wait_condition(lambda: self.go)
        return total

    @workflow.signal
    def release(self) -> None:
        self.go = True


async def serve(address: str) -> None:
    worker = Worker(
        await Client.connect(address),
        task_queue="bench",
        workflows=[Counter, Steps, Payload, Parked],
        activities=[draw, blob],
        # The default of 10 s would be most of the time to recover.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    )
    probe.mark("ready")
    await worker.run()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
