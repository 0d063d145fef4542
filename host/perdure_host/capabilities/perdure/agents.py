"""`perdure:agent/agents`. The callee deduplicates calls by idempotency key, so each takes effect exactly once."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable

import msgspec

from ...errors import NotFound
from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.messaging import AgentMessage, ItemPage, MessageRouter, retry_until_outcome
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...ids import AgentId, decode_handle_id, encode_handle_id
from ...oplog.entries import Effect, End, Entry, Start
from .rewinding import rewind_call

agents = Interface("perdure:agent/agents@1")
Message = tuple[tuple[str, str, str | None] | None, str, str]
_SHOWN_CHARACTERS = 200
_PART_NAMES = ("the agent", "the method", "the arguments", "the due time")
# The largest timestamp that a store's 64-bit column holds.
_LAST_TIME = 2**63 - 2


def _create_job(
    session: Session,
    message: Message,
    perform_call: Callable[[InFlightCall, str, AgentMessage], Awaitable[str]],
    due: int,
) -> Job:
    to, method, arguments = message
    services, sender, status = session.services, session.journal.agent_id, session.status
    address = to or (status.agent_type, status.identity, AgentId.parse(sender).phantom)

    def run(in_flight_call: InFlightCall) -> Awaitable[object]:
        async def run_attempt() -> str:
            agent = sender if to is None else await services.message_router.resolve_agent_id(*to)
            agent_message = AgentMessage(address, sender, in_flight_call.key, method, arguments)
            if not (spans := in_flight_call.spans):
                return await perform_call(in_flight_call, agent, agent_message)
            with spans.use_call_context(in_flight_call.start):
                return await perform_call(in_flight_call, agent, agent_message)

        return retry_until_outcome(services, in_flight_call, run_attempt)

    # A fork replays this call under another id, so the digest must not include the sender's id.
    name = "self" if to is None else f"{to[0]}({to[1][1:-1]}){f'[{to[2]}]' if to[2] else ''}"
    shown = f"{name}.{method} {arguments[:_SHOWN_CHARACTERS]}"
    values = [name.encode(), method.encode(), arguments.encode(), due.to_bytes(8)]
    return Job(shown, values, run, parts=list(zip(_PART_NAMES, values, strict=True)))


@agents.declare_effect("invoke", Effect.WRITE_REMOTE)
def invoke(session: Session, message: Message) -> Job:
    services = session.services

    async def perform_call(in_flight_call: InFlightCall, agent: str, agent_message: AgentMessage) -> str:
        in_flight_call.awaited_invocation = agent, agent_message.key
        with in_flight_call.enter_wait():
            return await services.message_router.invoke(agent, agent_message)

    return _create_job(session, message, perform_call, 0)


@agents.declare_effect("send", Effect.WRITE_REMOTE)
def send(session: Session, message: Message) -> Job:
    return _create_one_way_job(session, message, 0)


@agents.declare_effect("schedule", Effect.WRITE_REMOTE)
def schedule(session: Session, message: Message, due: int) -> Job:
    return _create_one_way_job(session, message, min(max(due, 1), _LAST_TIME))


def _create_one_way_job(session: Session, message: Message, due: int) -> Job:
    services = session.services

    async def perform_call(in_flight_call: InFlightCall, agent: str, agent_message: AgentMessage) -> str:
        await services.message_router.deliver_message(agent, agent_message, due)
        return encode_handle_id(agent, agent_message.key)

    return _create_job(session, message, perform_call, due)


@agents.declare_effect("join", Effect.READ_REMOTE)
def join(session: Session, receipt: str) -> Job:
    services, waiter = session.services, session.journal.agent_id

    async def run_attempt(in_flight_call: InFlightCall) -> str:
        agent, key = decode_handle_id(receipt)
        if result := await services.message_router.result(agent, key, None):
            return result
        in_flight_call.awaited_invocation = agent, key
        with in_flight_call.enter_wait():
            return str(await services.message_router.result(agent, key, waiter))

    return Job(
        receipt,
        [receipt.encode()],
        lambda t: retry_until_outcome(services, t, lambda: run_attempt(t)),
        checks_ready_first=True,
    )


@agents.declare_effect("withdraw", Effect.WRITE_REMOTE)
def withdraw(session: Session, receipt: str) -> Job:
    services = session.services

    async def run_attempt() -> str:
        dropped = await services.message_router.cancel_invocation(
            *decode_handle_id(receipt), "cancelled", "the call was cancelled"
        )
        return "true" if dropped else "false"

    return Job(
        receipt, [receipt.encode()], lambda in_flight_call: retry_until_outcome(services, in_flight_call, run_attempt)
    )


@agents.declare_effect("cancel", Effect.WRITE_REMOTE)
def cancel(session: Session, receipt: str) -> Job:
    services = session.services

    async def run_attempt() -> str:
        is_cancelled = await services.message_router.cancel_running_invocation(*decode_handle_id(receipt))
        return "true" if is_cancelled else "false"

    return Job(
        receipt, [receipt.encode()], lambda in_flight_call: retry_until_outcome(services, in_flight_call, run_attempt)
    )


@agents.declare_effect("read-items", Effect.READ_REMOTE)
def read_items(session: Session, receipt: str, after: int) -> Job:
    services, waiter = session.services, session.journal.agent_id

    async def run_attempt(in_flight_call: InFlightCall) -> str:
        agent, key = in_flight_call.awaited_invocation = decode_handle_id(receipt)
        with in_flight_call.enter_wait():
            return msgspec.json.encode(await services.message_router.read_items(agent, key, after, waiter)).decode()

    return Job(
        receipt,
        [receipt.encode(), after.to_bytes(8)],
        lambda in_flight_call: retry_until_outcome(services, in_flight_call, lambda: run_attempt(in_flight_call)),
    )


@agents.declare_recorder("rewind-items", effect=Effect.WRITE_LOCAL)
def rewind_items(session: Session, receipt: str, kept_id: int) -> None:
    if session.mode.is_unrecorded or (session.cursor and session.cursor.has_steps()):
        return
    if session.cursor:
        session.go_live()
    journal, starts = session.journal, set()
    for index, entry in journal.read(journal.status.last_invocation_index, journal.last, journal.status):
        match entry:
            case Start() if (entry.function, entry.request) == (agents.format_label("read-items"), receipt):
                starts.add(index)
            case End(outcome=("ok", str(text))) if entry.start in starts:
                starts.remove(entry.start)
                if any(item_id > kept_id for item_id, _ in msgspec.json.decode(text, type=ItemPage).items):
                    rewind_call(session, entry.start, index)
                    return


async def withdraw_timers(post: MessageRouter, dropped: Iterable[tuple[int, Entry]]) -> set[int]:
    """Cancels the timers that the `dropped` entries scheduled, for a revert.

    Returns the index of each cancelled Start.
    """
    starts, undone = set(), set()
    for index, entry in dropped:
        if isinstance(entry, Start) and entry.function == agents.format_label("schedule"):
            starts.add(index)
        elif isinstance(entry, End) and entry.start in starts and entry.outcome and entry.outcome[0] == "ok":
            with contextlib.suppress(NotFound):
                if await post.cancel_invocation(
                    *decode_handle_id(entry.outcome[1]), "reverted", "the call that set it was reverted"
                ):
                    undone.add(entry.start)
    return undone
