"""Handlers of the operations that deploy revisions, invoke agents and manage them."""

import uuid

from perdure._runtime.durations import parse_duration

from ..agents.references import Arguments, Call, Target
from ..agents.runtime import Runtime
from ..errors import InvalidRequest
from ..hostcalls.messaging import ItemPage
from ..ids import AgentId
from ..oplog import entries as e
from ..revisions.deployment import Deployed, Files
from . import views
from .inspection import resolve_agent_id
from .models import CompactionResult, DeployResult, ForkResult, RevertResult, StreamStart, UpdateResult


async def deploy_revision(
    runtime: Runtime,
    source: str,
    component: bytes | None,
    env: dict[str, str] | None,
    files: Files | None,
    allow_overlay: bool = False,
) -> DeployResult | None:
    """Creates a revision unless the newest one is equal. Returns None if `component` is None but is needed.

    If `env` or `files` is None, the revision inherits it from the previous one. With `allow_overlay`, a revision of the
    same source counts as equal even if it is not a full build.
    """
    deployment = runtime.create_deployment(source, env, files, allow_overlay=allow_overlay)
    deployed = await deployment.deploy_component(component)
    return None if deployed is None else await complete_deployment(runtime, deployed)


async def complete_deployment(runtime: Runtime, deployed: Deployed) -> DeployResult:
    revision, is_new = deployed
    await runtime.create_scheduled_agents(revision)
    warnings = revision.record.manifest.warnings if is_new else []
    return {"revision": revision.number, "new": is_new, "types": list(revision.types), "warnings": warnings}


async def call_agent(
    runtime: Runtime,
    target: Target,
    method: str,
    arguments: Arguments,
    key: str | None = None,
    principal: str | None = None,
) -> str:
    """Invokes `method` and returns its result as JSON. `principal` is JSON too, or None if it is anonymous."""
    return await runtime.call(Call(target, method, arguments, key, principal))


async def send_invocation(
    runtime: Runtime,
    target: Target,
    method: str,
    arguments: Arguments,
    key: str | None = None,
    principal: str | None = None,
) -> str:
    """Queues an invocation, and returns its idempotency key once it is committed."""
    key = str(uuid.uuid4()) if key is None else key
    await runtime.send(Call(target, method, arguments, key, principal))
    return key


async def open_stream(
    runtime: Runtime,
    target: Target,
    method: str,
    arguments: Arguments,
    key: str | None = None,
    principal: str | None = None,
) -> StreamStart:
    """Invokes a generator method, whose items `read_items` then returns. Any other method is run to its result."""
    agent_id, result = await runtime.open_stream(Call(target, method, arguments, key, principal))
    return {"agent": agent_id, "result": result}


async def read_items(runtime: Runtime, agent: str, key: str, after: int = 0, principal: str | None = None) -> ItemPage:
    """Waits for the items that follow the position `after`. If `principal` is given, the call must be its own."""
    return await runtime.read_items(await resolve_agent_id(runtime, agent), key, after, principal)


async def receive_webhook(
    runtime: Runtime,
    target: Target,
    method: str,
    arguments: Arguments,
    key: str | None = None,
    principal: str | None = None,
) -> str | None:
    """Passes a request from anyone, the only one of `arguments`, to a `@webhook` method. None means it is queued."""
    return await runtime.webhooks.receive_request(target, method, arguments.positional[0], key)


async def cancel_invocation(
    runtime: Runtime, agent: str, key: str, running: bool = False, principal: str | None = None
) -> None:
    """Drops an invocation that has not started or, with `running`, raises CancelledError in one that has.

    If `principal` is given, the invocation must be its own.
    """
    agent_id = await resolve_agent_id(runtime, agent)
    await runtime.controller.cancel_invocation(agent_id, key, running=running, principal=principal)


async def complete_promise(runtime: Runtime, id: str, value_json: str) -> bool:
    """Completes a promise. Returns False if it already has a value, which it keeps."""
    return await runtime.controller.complete_promise(id, value_json)


async def update_agent(
    runtime: Runtime, agent: str, to: int | None = None, mode: e.UpdateMode = "auto"
) -> UpdateResult:
    """Updates the agent to revision `to`. The status is `pending` if the update must wait for an invocation to end."""
    result = await runtime.controller.update_agent(await resolve_agent_id(runtime, agent), to, mode)
    return views.describe_update_result(result)


async def revert_agent(
    runtime: Runtime, agent: str, to: int | None = None, invocations: int | None = None, drop_queued: bool = False
) -> RevertResult:
    """Reverts to the index `to`, or by a number of `invocations`. If neither is given, reverts one invocation.

    Queued invocations that have not started run afterwards, unless `drop_queued` is true.
    """
    agent_id = await resolve_agent_id(runtime, agent)
    result = await runtime.controller.revert_agent(agent_id, to, invocations, drop_queued=drop_queued)
    journal = result.journal
    return {
        "id": agent_id,
        "to": result.to,
        "revision": journal.status.revision,
        "queued": result.queued_count,
        "dropped": [views.describe_entry(journal, index, journal.read_entry(index)) for index in result.dropped_calls],
        "not_undone": [
            views.describe_entry(journal, index, start) | {"reverted": False} for index, start in result.remote_writes
        ],
    }


async def fork_agent(runtime: Runtime, agent: str, at: int | None = None, phantom: str | None = None) -> ForkResult:
    """Copies the agent's oplog, up to the index `at`, to a phantom with the same constructor arguments."""
    source_id = await resolve_agent_id(runtime, agent)
    copy_id = format_fork_id(source_id, phantom or str(uuid.uuid4()))
    return {"id": copy_id, "at": await runtime.controller.fork_agent(source_id, copy_id, at)}


def format_fork_id(source_id: str, phantom: str) -> str:
    return str(AgentId.parse(source_id).with_phantom(phantom))


async def interrupt_agent(runtime: Runtime, agent: str) -> None:
    """Stops the agent until it is resumed. New invocations are queued."""
    await runtime.controller.interrupt_agent(await resolve_agent_id(runtime, agent))


async def resume_agent(runtime: Runtime, agent: str) -> None:
    """Lets an interrupted agent continue."""
    await runtime.controller.resume_agent(await resolve_agent_id(runtime, agent))


async def crash_agent(runtime: Runtime, agent: str) -> None:
    """Discards the agent's instance, so that it recovers from its oplog."""
    await runtime.controller.crash_agent(await resolve_agent_id(runtime, agent))


async def delete_agent(runtime: Runtime, agent: str, idle_for: str | None = None, dry_run: bool = False) -> bool:
    """Deletes the agent and its oplog, even if the oplog is corrupt. Returns whether it did, or would.

    With `idle_for`, such as "7d", only if the agent has no pending work and has had no call for that long.
    """
    try:
        idle_seconds = None if idle_for is None else parse_duration(idle_for)
    except ValueError as error:
        raise InvalidRequest(f"idle_for: {error}") from None
    return await runtime.controller.delete_agent(await resolve_agent_id(runtime, agent), idle_seconds, dry_run=dry_run)


async def compact_agent(runtime: Runtime, agent: str) -> CompactionResult:
    """Drops the history before the newest snapshot from which the agent recovers. `reason` says why it could not."""
    agent_id = await resolve_agent_id(runtime, agent)
    result = await runtime.controller.compact_agent(agent_id)
    return {"id": agent_id, "to": result.to, "reason": result.reason}


async def accept_loss(runtime: Runtime, agent: str) -> list[str]:
    """Lets an agent whose newest entries are missing run from the remaining ones. Returns what was lost."""
    return await runtime.controller.accept_loss(await resolve_agent_id(runtime, agent))
