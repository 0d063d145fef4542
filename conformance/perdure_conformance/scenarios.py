"""Work whose results and outside effects must be the same however often the host dies.

Each step is one that a client may repeat when it gets no answer.
"""

import contextlib
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from perdure_host.errors import Conflict, InvocationError, NotFound

from .server import Request
from .world import HostFixture, new_name

_FORK = uuid.UUID(int=1)
#: As an argument, is replaced by a URL that is unique to the step.
URL = object()
#: No scenario has more requests open at once, counting those of an unfinished custom operation.
MOST_IN_FLIGHT = 3

Step = Callable[[HostFixture, "Run"], Awaitable[Any]]


class Observed(NamedTuple):
    #: With each random value replaced by the paths that it was sent to.
    results: list[Any]
    #: For each path, how many requests that differ in key or body it got.
    effects: dict[str, int]


@dataclass
class Run:
    """One client's progress through a scenario. It can be pickled, and continued in another process."""

    scenario: str
    server_url: str
    #: An older and the newest revision of the core.
    revisions: tuple[int, int]
    name: str = field(default_factory=new_name)
    #: Of the steps that the host has acknowledged.
    results: list[Any] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return len(self.results) == len(SCENARIOS[self.scenario])

    async def step(self, world: HostFixture) -> None:
        self.results.append(await SCENARIOS[self.scenario][len(self.results)](world, self))

    async def finish(self, world: HostFixture) -> None:
        while not self.done:
            await self.step(world)

    def collect_observations(self, requests: Sequence[Request], crashes: int) -> Observed:
        """Also checks that no more requests were repeated than the crashes can have cut off."""
        prefix = f"/{self.name}"
        sent = [(r.path.removeprefix(prefix), r.key, r.body.decode()) for r in requests if r.path.startswith(prefix)]
        distinct = sorted(set(sent))
        assert len({key for _, key, _ in distinct}) == len(distinct), f"requests that differ share a key: {distinct}"
        assert len(sent) - len(distinct) <= crashes * MOST_IN_FLIGHT, f"finished requests were sent again: {sent}"

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(plain, value))
            paths = [path for path, _, body in distinct if body == value]
            return paths or (value.replace(self.name, "") if isinstance(value, str) else value)

        return Observed(plain(self.results), dict(Counter(path for path, _, _ in distinct)))


async def deploy_revisions(world: HostFixture) -> tuple[int, int]:
    return await world.deploy("core"), await world.deploy("core", env={"UNUSED": "1"})


def _create_call_step(agent_type: str, method: str, *arguments: Any, send: bool = False, fork: bool = False) -> Step:
    async def step(world: HostFixture, run: Run) -> Any:
        base, number = f"{run.server_url}/{run.name}", str(len(run.results))
        agent = world.agent(agent_type, f"{base}/constructor" if agent_type == "Fragile" else run.name)
        handle = getattr(agent[_FORK] if fork else agent, method).with_key(number)
        try:
            return await (handle.send if send else handle)(*(f"{base}/{number}" if a is URL else a for a in arguments))
        except InvocationError as error:
            return f"{error.code}: {error}"

    return step


def _create_output_step(agent_type: str) -> Step:
    return lambda world, run: world.output(world.id(agent_type, run.name))


def _update(position: int, mode: Literal["auto", "manual"]) -> Step:
    async def step(world: HostFixture, run: Run) -> Any:
        agent_id = world.id("Ledger", run.name)
        await world.admin.update(agent_id, run.revisions[position], mode)
        found = await world.admin.get(agent_id)
        return [found["revision"], *(update["status"] for update in found["updates"])]

    return step


def _create_revert_step(agent_type: str, member: Literal["invocations", "status"], value: object) -> Step:
    """Undoes one invocation, unless the agent's `member` shows that this was done."""

    async def step(world: HostFixture, run: Run) -> None:
        agent_id = world.id(agent_type, run.name)
        if (await world.admin.get(agent_id))[member] == value:
            await world.admin.revert(agent_id)

    return step


async def _fork_agent(world: HostFixture, run: Run) -> None:
    with contextlib.suppress(Conflict):
        await world.admin.fork(world.id("Ledger", run.name), None, str(_FORK))


async def _compact(world: HostFixture, run: Run) -> None:
    await world.admin.compact(world.id("Ledger", run.name))


async def _delete(world: HostFixture, run: Run) -> None:
    with contextlib.suppress(NotFound):
        await world.admin.delete(world.id("Payer", run.name))


def _add(number: int, *, fork: bool = False) -> Step:
    return _create_call_step("Ledger", "add", number, URL, fork=fork)


SCENARIOS: dict[str, list[Step]] = {
    "payments": [
        _create_call_step("Payer", "pay", URL, 3),
        _create_call_step("Payer", "history"),
        _create_output_step("Payer"),
    ],
    "concurrent": [_create_call_step("Payer", "pay_at_once", URL, 3), _create_call_step("Payer", "history")],
    "operations": [
        _create_call_step("Payer", "order", URL),
        _create_call_step("Payer", "order", URL),
        _create_call_step("Payer", "history"),
    ],
    "snapshots": [
        *(
            step
            for line in "ab"
            for step in (_create_call_step("SavedPayer", "write", line), _create_call_step("SavedPayer", "pay", URL))
        ),
        _create_call_step("SavedPayer", "write", "c"),
        _create_call_step("SavedPayer", "history"),
        _create_output_step("SavedPayer"),
    ],
    "queue": [
        *(_create_call_step("Counter", "append_digit", digit, 0.002, send=True) for digit in (1, 2, 3)),
        _create_call_step("Counter", "fail", "on purpose"),
        _create_call_step("Counter", "increment", 0),
        _create_output_step("Counter"),
    ],
    "constructor": [_create_call_step("Fragile", "count"), _create_call_step("Fragile", "count")],
    "blobs": [_create_call_step("Hoarder", "resize", size) for size in (100_000, 200_000, 100_000, 0)],
    "trap": [
        _create_call_step("Glutton", "produce", 70_000),
        _create_call_step("Glutton", "trap", "exit"),
        _create_revert_step("Glutton", "status", "failed"),
        _create_call_step("Glutton", "produced"),
    ],
    "updates": [_add(1), _add(2), _add(3), _update(0, "auto"), _add(4), _update(1, "manual"), _add(5)],
    "history": [
        _add(1),
        _add(2),
        _add(3),
        _create_revert_step("Ledger", "invocations", 3),
        _fork_agent,
        _add(4),
        _add(5, fork=True),
    ],
    "compaction": [
        *map(_add, (1, 2, 3)),
        _compact,
        _add(4),
        _fork_agent,
        _update(0, "auto"),
        _add(5),
        _compact,
        _add(6),
        _add(7, fork=True),
    ],
    "deleting": [
        _create_call_step("Payer", "pay", URL),
        _delete,
        _create_call_step("Payer", "pay", URL),
        _create_call_step("Payer", "history"),
    ],
}
