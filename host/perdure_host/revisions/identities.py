"""Rejects a deployment after which the arguments that name an existing agent would name a new, empty one.

An id holds every constructor argument, defaults included, so it depends on the newest revision. Only a guest knows its
defaults, so both revisions must identify the same arguments.
"""

import asyncio
import contextlib
import copy
import functools
import operator
from collections.abc import AsyncIterator, Iterator
from typing import Any

from perdure import codec

from ..errors import Conflict, Damaged, InvalidRequest, NotFound
from ..ids import AgentId, format_id_prefix
from ..storage.store import Store
from .catalog import Catalog, Revision, RevisionRecord
from .component import CompiledComponent
from .manifest import AgentType

#: A parameter's name, then the names of the record fields within its value.
_Path = tuple[str, ...]
#: Constructor arguments as JSON values, by the parameter names of the deployed revision.
_Arguments = dict[str, Any]
_PAGE_SIZE = 500
# A changed default shows with any agent's arguments. Several are tried because of unions and optional records.
_SAMPLE_COUNT = 8


async def check_identities(store: Store, catalog: Catalog, record: RevisionRecord) -> None:
    """Raises Conflict if deploying `record` would change which agent some constructor arguments name."""
    candidate = Revision(0, record)
    for name, new_type in candidate.types.items():
        # There is nothing to compare with if the type is new or its revision is corrupt.
        with contextlib.suppress(NotFound, Damaged):
            deployed = catalog.get_newest(name)
            old_type = deployed.types[name]
            if old_type.ephemeral or not _may_differ(old_type, new_type):
                continue
            if samples := await _read_samples(store, old_type):
                components = await catalog.load_component(deployed), await catalog.load_component(candidate)
                await _Comparison(store, old_type, new_type, *components).check(samples)


def _may_differ(old_type: AgentType, new_type: AgentType) -> bool:
    if old_type.parameters != new_type.parameters:
        return bool(old_type.parameters)
    return any(not parameter.required or "$ref" in repr(parameter.schema) for parameter in old_type.parameters)


async def _iterate_agents(store: Store, agent_type: AgentType) -> AsyncIterator[tuple[str, _Arguments]]:
    """Yields the id and the arguments of each stored agent of the type."""
    after = format_id_prefix(agent_type.name)
    names = [parameter.name for parameter in agent_type.parameters]
    while page := store.list_agents(after, _PAGE_SIZE):
        for agent in page:
            agent_id = AgentId.parse(agent.id)
            if agent_id.agent_type != agent_type.name:
                return
            values = agent_id.decode_arguments()
            if len(values) <= len(names):
                yield agent.id, dict(zip(names, values, strict=False))
        after = page[-1].id
        await asyncio.sleep(0)


async def _read_samples(store: Store, agent_type: AgentType) -> list[tuple[str, _Arguments]]:
    samples = []
    async for agent in _iterate_agents(store, agent_type):
        samples.append(agent)
        if len(samples) == _SAMPLE_COUNT:
            break
    return samples


class _Comparison:
    def __init__(
        self,
        store: Store,
        old_type: AgentType,
        new_type: AgentType,
        old_component: CompiledComponent,
        new_component: CompiledComponent,
    ) -> None:
        self._store = store
        self._old_type = old_type
        self._old_component, self._new_component = old_component, new_component
        self._old_names = [parameter.name for parameter in old_type.parameters]
        new_names = [parameter.name for parameter in new_type.parameters]
        # Callers give a renamed parameter by position.
        self._renamed = {
            old_name: new_name
            for old_name, new_name in zip(self._old_names, new_names, strict=False)
            if old_name not in new_names and new_name not in self._old_names
        }

    async def check(self, samples: list[tuple[str, _Arguments]]) -> None:
        searched: set[str] = set()
        for sample_id, sample in samples:
            for omitted in self._list_omissions(sample):
                arguments = _remove_paths(sample, omitted)
                renamed = {self._renamed.get(name, name): value for name, value in arguments.items()}
                old_identity, new_identity = (
                    await self._compute_identity(self._old_component, arguments),
                    await self._compute_identity(self._new_component, renamed),
                )
                # Rejected arguments name no agent, and added parameters leave an agent its shorter id.
                if (
                    old_identity is None
                    or new_identity is None
                    or codec.dumps(new_identity[: len(old_identity)]) == codec.dumps(old_identity)
                ):
                    continue
                defaults = {
                    path: _get_value(dict(zip(self._old_names, old_identity, strict=True)), path) for path in omitted
                }
                if repr(defaults) not in searched:
                    searched.add(repr(defaults))
                    if agent_id := await self._find_agent(defaults) if omitted else sample_id:
                        raise self._build_error(agent_id, omitted)

    def _list_omissions(self, arguments: _Arguments) -> Iterator[list[_Path]]:
        """Yields sets of paths that a caller might leave out: none, each alone, and all optional parameters."""
        optional: list[_Path] = [(parameter.name,) for parameter in self._old_type.parameters if not parameter.required]
        if len(arguments) == len(self._old_names):
            yield []
        for path in (*optional, *_list_field_paths(arguments, ())):
            yield [path]
        if len(optional) > 1:
            yield optional

    async def _compute_identity(self, component: CompiledComponent, arguments: _Arguments) -> list[Any] | None:
        try:
            identity: list[Any] = codec.loads(
                await component.call_validator("identify", self._old_type.name, codec.dumps(arguments))
            )
        except InvalidRequest:
            return None
        return identity

    async def _find_agent(self, defaults: dict[_Path, str | None]) -> str | None:
        """Returns the id of an agent that has all of `defaults`, or is older than their parameters."""
        async for agent_id, arguments in _iterate_agents(self._store, self._old_type):
            if all(path[0] not in arguments or _get_value(arguments, path) == text for path, text in defaults.items()):
                return agent_id
        return None

    def _build_error(self, agent_id: str, omitted: list[_Path]) -> Conflict:
        name = self._old_type.name
        if omitted:
            names = ", ".join(".".join(path) for path in omitted)
            cause = f"changes the default of {names}, so a call that leaves that out"
            advice = "Keep the default and pass the new value explicitly, or make it required"
        else:
            cause = "changes the order, types or fields of its arguments, so a call"
            advice = "Keep the parameters as they were, and add new ones at the end with defaults"
        return Conflict(
            f"nothing was deployed: the constructor of {name} {cause} would reach a new, empty agent in place of "
            f"{agent_id}. {advice}; or delete such agents with `perdure agent delete`"
        )


def _list_field_paths(value: object, path: _Path) -> Iterator[_Path]:
    """Yields the paths of the object members within the arguments, without the parameters themselves."""
    for name, member in value.items() if isinstance(value, dict) else ():
        if path:
            yield *path, name
        yield from _list_field_paths(member, (*path, name))


def _remove_paths(arguments: _Arguments, paths: list[_Path]) -> _Arguments:
    remaining = copy.deepcopy(arguments)
    for path in paths:
        functools.reduce(operator.getitem, path[:-1], remaining).pop(path[-1], None)
    return remaining


def _get_value(arguments: _Arguments, path: _Path) -> str | None:
    """Returns the JSON text of the value at `path`, or None if there is none."""
    try:
        return codec.dumps(functools.reduce(operator.getitem, path, arguments))
    except KeyError, TypeError:
        return None
