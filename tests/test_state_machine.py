"""Calls, crashes, snapshots, updates, reverts, forks, compactions, corruption and storage errors, against a model."""

import asyncio
import contextlib
import json
import uuid
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from perdure_conformance.faults import CrashPoint
from perdure_conformance.waiting import TIMEOUT_SECONDS
from perdure_conformance.world import new_name
from perdure_host.errors import Conflict, HistoryDropped, InvocationError, StorageError

#: What each revision multiplies by. One can replay another's calls only if they agree.
SCALES = [10, 1, 1]
# Taken modulo the number of choices, so that no draw depends on the host's timing.
choices = st.integers(0, 63)


def pick_item(items, choice):
    return items[-1 - choice % len(items)]


@dataclass(frozen=True)
class State:
    revision: int
    items: tuple[int, ...] = ()
    keys: frozenset[str] = frozenset()
    #: The state before each invocation.
    earlier: tuple[State, ...] = field(default=(), repr=False)

    def invoked(self, **changes):
        return replace(self, earlier=(*self.earlier, self), **changes)


@dataclass
class Model:
    """What one `Ledger` should be."""

    phantom: uuid.UUID | None
    state: State
    #: By oplog index, including those that a revert has dropped.
    past: dict[int, State] = field(default_factory=dict)
    #: The number and the result of each `add`, by its key.
    calls: dict[str, tuple[int, list[int]]] = field(default_factory=dict)
    compacted_index: int = 0


class Ledgers(RuleBasedStateMachine):
    def __init__(self, runner, world, server, scales):
        super().__init__()
        self.runner, self.world, self.server, self.scales = runner, world, server, scales
        world.name = new_name()
        server.requests.clear()
        self.models = [Model(None, State(max(scales)))]
        self.spoiling = self.ever_spoiled = False
        #: The requests that had come when the last `add` returned.
        self.requests = 0

    def run(self, work):
        return self.runner.run(asyncio.wait_for(work, TIMEOUT_SECONDS))

    def persist(self, step):
        return self.run(self.world.retry_across_crashes(step))

    def agent(self, model):
        return self.world.agent("Ledger")[model.phantom] if model.phantom else self.world.agent("Ledger")

    def id(self, model):
        return self.world.id("Ledger") + (f"[{model.phantom}]" if model.phantom else "")

    def call_add(self, model, key, number):
        return self.agent(model).add.with_key(key)(number, f"{self.server.url}/{key}")

    @initialize()
    def create(self):
        self.read(0)

    @rule(which=choices, numbers=st.lists(st.integers(1, 9), min_size=1, max_size=3))
    def add(self, which, numbers):
        model = pick_item(self.models, which)
        for number in numbers:
            key, state = new_name(), model.state
            items = [*state.items, number * self.scales[state.revision]]
            assert self.persist(lambda key=key, number=number: self.call_add(model, key, number)) == items
            model.state, model.calls[key] = state.invoked(items=tuple(items), keys=state.keys | {key}), (number, items)
            before, sent = self.server.requests[: self.requests], self.server.requests[self.requests :]
            assert {(request.path, request.key) for request in sent} == {(f"/{key}", sent[0].key)}
            assert all(json.loads(request.body) == items for request in sent)
            assert sent[0].key not in {request.key for request in before}
            self.requests += len(sent)

    @rule(which=choices)
    def read(self, which):
        model, key = pick_item(self.models, which), new_name()
        assert self.persist(lambda: self.agent(model).read.with_key(key)()) == list(model.state.items)
        model.state = model.state.invoked()

    @rule(which=choices, call=choices)
    def repeat_a_key(self, which, call):
        model = pick_item(self.models, which)
        if not model.calls:
            return
        key, (number, result) = pick_item(list(model.calls.items()), call)
        with pytest.raises(Conflict):
            self.persist(lambda: self.call_add(model, key, number + 1))
        if key in model.state.keys:
            assert self.persist(lambda: self.call_add(model, key, number)) == result
        else:
            with pytest.raises(InvocationError, match="reverted"):
                self.persist(lambda: self.call_add(model, key, number))

    @rule()
    def crash_now(self):
        self.run(self.world.crash())

    @rule(commits=st.integers(1, 5), after=st.booleans())
    def crash_at_a_later_commit(self, commits, after):
        self.world.faults.point = CrashPoint(self.world.commits + commits, after)

    @rule(which=choices)
    def evict(self, which):
        self.persist(lambda: self.world.admin.crash(self.id(pick_item(self.models, which))))

    @rule(which=choices)
    def call_while_commits_fail(self, which):
        with self.world.fail_commits(), pytest.raises(StorageError):
            self.run(self.call_add(pick_item(self.models, which), new_name(), 1))

    @rule(spoiling=st.booleans())
    def save_snapshots_that_do_not_load(self, spoiling):
        self.persist(lambda: self.world.admin.set_config(self.world.name, "spoil" if spoiling else None))
        self.spoiling, self.ever_spoiled = spoiling, self.ever_spoiled or spoiling

    @rule(which=choices, revision=choices, mode=st.sampled_from(["auto", "manual"]))
    def update(self, which, revision, mode):
        model, to = pick_item(self.models, which), pick_item(list(self.scales), revision)
        result = self.persist(lambda: self.world.admin.update(self.id(model), to, mode))
        # An update that a crash interrupted may have finished by the time it is requested again.
        moved = {"succeeded": True, "unchanged": True, "failed": False}[result["status"]]
        if to == model.state.revision:
            assert result["status"] == "unchanged"
        elif mode == "manual":
            assert moved != self.spoiling, result
        elif self.scales[to] == self.scales[model.state.revision] and not self.ever_spoiled:
            assert moved, result
        if moved:
            model.state = replace(model.state, revision=to)

    @rule(which=choices, count=st.integers(1, 3))
    def revert_invocations(self, which, count):
        model = pick_item(self.models, which)
        earlier = model.state.earlier

        async def revert_once():
            if (await self.world.admin.get(self.id(model)))["invocations"] == len(earlier):
                await self.world.admin.revert(self.id(model), invocations=count)

        if count <= len(earlier):
            with self.allow_dropped_history(model):
                self.persist(revert_once)
                model.state = earlier[-count]

    def allow_dropped_history(self, model):
        return contextlib.suppress(*[HistoryDropped] * bool(model.compacted_index))

    @rule(which=choices)
    def compact(self, which):
        model = pick_item(self.models, which)
        result = self.persist(lambda: self.world.admin.compact(self.id(model)))
        assert result["to"] >= model.compacted_index
        model.compacted_index = result["to"]

    @rule(which=choices, point=choices)
    def revert_to_an_index(self, which, point):
        model = pick_item(self.models, which)
        index, state = pick_item(list(model.past.items()), point)
        with self.allow_dropped_history(model):
            self.persist(lambda: self.world.admin.revert(self.id(model), index))
            assert index >= model.compacted_index
            model.state = state

    @rule(which=choices, point=choices)
    def fork(self, which, point):
        source, phantom = pick_item(self.models, which), uuid.uuid4()
        index, state = pick_item(list(source.past.items()), point)

        async def fork_once():
            try:
                await self.world.admin.fork(self.id(source), index, str(phantom))
            except Conflict as error:
                if "exists already" not in str(error):
                    raise

        with self.allow_dropped_history(source):
            self.persist(fork_once)
            self.models.append(Model(phantom, state, dict(source.past), compacted_index=source.compacted_index))

    @invariant()
    def each_agent_is_where_its_model_is(self):
        for model in self.models:
            found = self.persist(lambda model=model: self.world.admin.get(self.id(model)))
            expected = {"revision": model.state.revision, "invocations": len(model.state.earlier), "pending": 0}
            assert {name: found[name] for name in expected} == expected
            model.past[found["entries"]] = model.state

    @invariant()
    def only_new_calls_have_effects(self):
        assert len(self.server.requests) == self.requests

    def teardown(self):
        self.world.faults.point = None
        self.crash_now()
        for which in range(len(self.models)):
            self.read(which)
        self.only_new_calls_have_effects()


@pytest.mark.rule("O5", "O6", "O8", "S9", "U5", "U6", "U8", "K2")
def test_any_mixture_of_steps_agrees_with_the_model(world, server, soak):
    chosen = settings(
        max_examples=200 if soak else 8,
        stateful_step_count=60 if soak else 30,
        # Timing decides which entries share a commit, so a shorter failing run cannot be searched for.
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    with asyncio.Runner() as runner:
        try:
            environments = [{"SCALE": str(scale), "UNUSED": str(number)} for number, scale in enumerate(SCALES)]
            scales = {runner.run(world.deploy("core", env=env)): int(env["SCALE"]) for env in environments}
            run_state_machine_as_test(seed(1)(lambda: Ledgers(runner, world, server, scales)), settings=chosen)
        finally:
            runner.run(world.finish())
