"""`perdure:agent/activities`: one host call covers all attempts of an activity.

Replay matches only its name and arguments. Each attempt uses the code, the timeout and the retry policy of the revision
that the agent is on at that time.
"""

import asyncio
import random
from typing import TYPE_CHECKING, Any

from perdure._runtime.redaction import redact_credentials

from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.registry import Interface
from ...hostcalls.services import Services
from ...hostcalls.session import Session
from ...oplog.entries import Effect, Output
from ...replay.retries import LONGEST_SECONDS, Failure, read_rule
from ...replay.schedules import Schedule, build_schedule
from ...settings import format_limit_error, format_setting_name
from ...storage.journal import Journal
from .context import CONFIG

if TYPE_CHECKING:
    from ...activities.attempts import AttemptFailure

activities = Interface("perdure:agent/activities@1")
_EFFECTS = {effect.value: effect for effect in Effect}
_SHOWN_CHARACTERS = 200
_MAX_REASON_CHARACTERS = 1000
_WORKER_DIED = "worker-died"
#: How often an attempt whose worker died is repeated although the retry policy does not ask for that.
_MAX_CRASH_RETRIES = 2
_OUTPUT_FLUSH_SECONDS = 0.05


class _ActivityCall:
    """The job of one call. It holds no instance, which it may outlive."""

    def __init__(self, services: Services, journal: Journal, in_flight_call: InFlightCall) -> None:
        self._services = services
        self._runner = services.get_activity_runner()
        self._journal = journal
        self._call = in_flight_call
        self._output_bytes = 0
        self._flush_timer: asyncio.TimerHandle | None = None
        self._schedule: tuple[str, Schedule] | None = None

    def get_config(self, name: str) -> str | None:
        value = self._services.store.get_value(CONFIG, name)
        return self._runner.get_env(self._journal.status.revision).get(name) if value is None else value

    def write_output(self, stream: str, text: str) -> None:
        """Adds `text` to the agent's log, up to `max_payload_bytes` for each attempt."""
        limit, data = self._services.settings.max_payload_bytes, text.encode()
        if not data or self._output_bytes > limit or self._call.task.cancelling():
            return
        self._output_bytes += len(data)
        if self._output_bytes > limit:
            setting = format_setting_name("max_payload_bytes")
            stream, data = "host", f"an activity's output over {limit:,} bytes is discarded ({setting})\n".encode()
        journal, show = self._journal, self._services.on_output
        journal.append(Output(self._services.clock.now(), stream, data, is_from_activity=True))
        if show:
            journal.after_commit(lambda error: None if error else show(journal.agent_id, stream, data))
        # The output of a short attempt shares the commit of its outcome.
        if self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(_OUTPUT_FLUSH_SECONDS, self._flush_output)

    def _flush_output(self) -> None:
        self._flush_timer = None
        self._journal.flush()

    async def run(self, name: str, arguments: str, private: str, principal: str) -> tuple[str, Any]:
        from ...activities.attempts import AttemptRequest

        call, journal, limit = self._call, self._journal, self._services.settings.max_payload_bytes
        if len(arguments) + len(private) > limit // 4 and (size := len((arguments + private).encode())) > limit:
            return _create_size_error(f"the input of the activity {name}", size, limit)
        request = AttemptRequest(name, arguments, private, journal.agent_id, principal, call.key, limit)
        try:
            while True:
                if call.attempts:
                    await call.sleep_until(call.attempts[-1].until)
                self._output_bytes = 0
                outcome = await self._runner.run_attempt(journal.status.revision, request, self)
                if isinstance(outcome, str):
                    return "ok", outcome
                if isinstance(outcome, int):
                    return _create_size_error(f"the activity {name} ran, but its result", outcome, limit)
                failure = outcome._replace(
                    message=redact_credentials(outcome.message), traceback=redact_credentials(outcome.traceback)
                )
                if not await self._schedule_retry(name, failure):
                    return "err", failure[:5]
        finally:
            if self._flush_timer:
                self._flush_timer.cancel()

    async def _schedule_retry(self, name: str, failure: AttemptFailure) -> bool:
        """Logs a failed attempt. If another is to follow, commits its time and returns True."""
        now = self._services.clock.now()
        delay = self._get_policy_delay(name, failure.code, now) if failure.is_retryable else None
        if delay is None and failure.code == _WORKER_DIED:
            crash_count = sum(attempt.cause == _WORKER_DIED for attempt in self._call.attempts)
            delay = 0 if crash_count < _MAX_CRASH_RETRIES else None
        reason = f"{failure.kind}: {failure.message}" if failure.kind else failure.message
        if failure.declared is None or delay is not None:
            self._output_bytes = 0
            details = failure.traceback or f"{reason}\n"
            self.write_output("stderr", f"attempt {self._call.retries + 1} of the activity {name} failed:\n{details}")
        if delay is not None:
            retry_at = now + round(min(delay, LONGEST_SECONDS) * 1e6)
            await self._call.record_retry(reason[:_MAX_REASON_CHARACTERS], retry_at, failure.code)
        return delay is not None

    def _get_policy_delay(self, name: str, code: str, now: int) -> float | None:
        spec = self._runner.find_activity(self._journal.status.revision, name)
        if spec is None or spec.retry is None:
            return None
        if self._schedule is None or self._schedule[0] != spec.retry:
            # After a recovery or an update, the recorded attempts restore the schedule's state.
            schedule = build_schedule(read_rule(spec.retry).policy, random.Random(self._call.key).uniform)
            for attempt in self._call.attempts:
                schedule(Failure("", "", attempt.cause or ""), attempt.time / 1e6)
            self._schedule = spec.retry, schedule
        return self._schedule[1](Failure("", "", code), now / 1e6)


def _create_size_error(description: str, size: int, limit: int) -> tuple[str, Any]:
    return "err", ("too-large", "", format_limit_error(description, size, "max_payload_bytes", limit), "", None)


@activities.declare_effect("start", Effect.WRITE_REMOTE)
def start_activity(session: Session, name: str, effect_name: str, arguments: str, private: str) -> Job:
    services, journal, principal = session.services, session.journal, session.principal

    def run(in_flight_call: InFlightCall) -> Any:
        return _ActivityCall(services, journal, in_flight_call).run(name, arguments, private, principal)

    shown = f"{name} {arguments[:_SHOWN_CHARACTERS]}"
    return Job(shown, [name.encode(), arguments.encode(), private.encode()], run, _EFFECTS[effect_name])


@activities.declare_deterministic("finish")
def finish_activity(session: Session, call: int) -> object:
    return session.calls.take_outcome(call)


@activities.declare_deterministic("check-writable")
def check_writable(session: Session) -> tuple[str, str | None]:
    error = session.get_read_only_error("the use of a running activity's future")
    return "ok" if error is None else "err", error
