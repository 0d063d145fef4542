"""`perdure:agent/promises`. A promise and its value are entries in the oplog of the agent that made it."""

import hashlib

from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.messaging import retry_until_outcome
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...ids import decode_handle_id, encode_handle_id
from ...oplog.entries import Effect, Promised

promises = Interface("perdure:agent/promises@1")
#: The prefix of promises in the `keys` table. No invocation key may begin with it.
PROMISE_KEY = " promise:"


def format_promise_key(token: str) -> str:
    """Returns the key under which the promise `token` is stored in the `keys` table."""
    return PROMISE_KEY + token


@promises.declare_effect("create", Effect.WRITE_LOCAL)
def create(session: Session, value_type: str) -> Job:
    journal, clock = session.journal, session.services.clock

    async def run(in_flight_call: InFlightCall) -> tuple[str, str]:
        # This call's key never leaves the host, so the token is unguessable.
        token = hashlib.sha256(in_flight_call.key.encode()).hexdigest()[:32]
        if not (in_flight_call.is_resumed and journal.find_key(format_promise_key(token))):
            journal.put_key(format_promise_key(token), journal.append(Promised(clock.now(), value_type)), 0)
        return "ok", encode_handle_id(journal.agent_id, token)

    # The type is not matched on replay: a new revision may move or rename it.
    return Job(value_type, [], run)


@promises.declare_effect("complete", Effect.WRITE_REMOTE)
def complete(session: Session, promise: str, value: str) -> Job:
    services = session.services

    async def run_attempt(in_flight_call: InFlightCall) -> str:
        return (
            "true"
            if await services.message_router.complete_promise(*decode_handle_id(promise), value, in_flight_call.key)
            else "false"
        )

    return Job(
        promise, [promise.encode(), value.encode()], lambda t: retry_until_outcome(services, t, lambda: run_attempt(t))
    )


@promises.declare_effect("join", Effect.READ_REMOTE)
def join(session: Session, promise: str) -> Job:
    services, waiter = session.services, session.journal.agent_id

    async def run_attempt(in_flight_call: InFlightCall) -> str:
        owner, token = decode_handle_id(promise)
        if value := await services.message_router.get_promise_value(owner, token, False):
            return value
        # Completing a promise wakes its owner, so the owner can wait with no instance in memory.
        with in_flight_call.enter_wait("suspendable" if owner == waiter else "waiting", promise_token=token):
            return str(await services.message_router.get_promise_value(owner, token, True))

    return Job(
        promise,
        [promise.encode()],
        lambda t: retry_until_outcome(services, t, lambda: run_attempt(t)),
        checks_ready_first=True,
    )
