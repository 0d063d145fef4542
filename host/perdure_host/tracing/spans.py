"""Derives an agent's spans from the entries that it commits. Replay appends no entry, and so emits no span.

A span's ids and start time follow from its first entry. One that is open when its agent leaves memory is never ended,
and is started again from the oplog. Attributes hold no argument, result, header or error message.
"""

import contextlib
import re
from urllib.parse import urlsplit

from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode

from ..errors import PerdureError
from ..oplog import entries as e
from ..storage.journal import Journal
from .tracer import Tracer, format_headers, parse_context

_KINDS = {
    "http.start": SpanKind.CLIENT,
    "websocket.connect": SpanKind.CLIENT,
    "activities.start": SpanKind.INTERNAL,
    "agents.invoke": SpanKind.CLIENT,
    "agents.send": SpanKind.PRODUCER,
    "agents.schedule": SpanKind.PRODUCER,
}
# The type, identity, phantom id and method at the beginning of the request of a call between agents.
_CALLEE = re.compile(r'(\w+)(?:\((?:"(?:[^"\\]|\\.)*"|[^")])*\))?(?:\[[^\]]*\])?\.(\w+) ')


class AgentSpans:
    def __init__(self, tracer: Tracer, journal: Journal) -> None:
        self._tracer = tracer
        self._journal = journal
        self._invoked_index = 0 if journal.status.running is None else journal.status.last_invocation_index
        #: The open spans, by the index of their Invoked or Start entry.
        self._spans: dict[int, Span] = {}
        self._committed_entries: dict[int, e.Entry] = {}

    def get_headers(self, start_index: int) -> dict[str, str]:
        """Returns the W3C headers for the host call at `start_index`, which is committed."""
        return format_headers(self._get_call_span(start_index) or self._get_invocation_span())

    def use_call_context(self, start_index: int) -> contextlib.AbstractContextManager[None]:
        """Makes the host call at `start_index` the parent of the invocations that the block queues."""
        return self._tracer.use_context(" ".join(self.get_headers(start_index).values()))

    def prepare_commit(self) -> None:
        """Makes the entries that are about to be committed start and end their spans once they are."""
        entries = dict(enumerate(self._journal.buffer, self._journal.last_committed_index + 1))

        def apply_entries(error: Exception | None) -> None:
            self._committed_entries = {} if error else entries
            # If an earlier entry cannot be read, spans are lost, and the commit's other callbacks still run.
            with contextlib.suppress(PerdureError):
                self._apply_entries()
            self._committed_entries = {}

        if entries:
            self._journal.after_commit(apply_entries)

    def _read_entry(self, index: int) -> e.Entry:
        return self._committed_entries.get(index) or self._journal.read_entry(index)

    def _apply_entries(self) -> None:
        for index, entry in self._committed_entries.items():
            match entry:
                case e.Invoked():
                    self._spans.clear()
                    self._invoked_index = index
                    self._start_invocation_span(entry)
                case e.Start() if entry.digest and entry.function in _KINDS:
                    self._start_call_span(index, entry)
                case e.Attempt() if entry.cause and (span := self._get_call_span(entry.start)):
                    span.add_event("retry", {"error.type": str(entry.cause)}, entry.time * 1000)
                case e.End() if span := self._get_call_span(entry.start):
                    _end_span(self._spans.pop(entry.start), entry.time, _record_outcome(span, entry.outcome))
                case e.Finished():
                    failure = entry.failure
                    self._end_invocation_span(entry.time, (failure.type or failure.code) if failure else None)
                case e.Dropped(failure=e.Failure(code="interrupted")):
                    self._end_invocation_span(entry.time, entry.failure.code)
                case e.Failed():
                    self._end_invocation_span(entry.time, "agent-failed")
                case e.Reverted():
                    self._end_invocation_span(entry.time, "reverted")

    def _get_seed(self, index: int, entry: e.Entry) -> bytes:
        return b"%d %d " % (index, entry.time) + self._journal.status.incarnation

    def _get_invocation_span(self) -> Span:
        if not self._invoked_index:
            return INVALID_SPAN
        if span := self._spans.get(self._invoked_index):
            return span
        invoked = self._read_entry(self._invoked_index)
        assert isinstance(invoked, e.Invoked)
        return self._start_invocation_span(invoked)

    def _start_invocation_span(self, invoked: e.Invoked) -> Span:
        journal, index = self._journal, self._invoked_index
        # A constructor belongs to the trace of the invocation that needs it, which is queued just before.
        entry = self._read_entry(invoked.call or index - 1)
        queued = entry if isinstance(entry, e.Queued) else e.Queued(0, "", "")
        agent_type, method = journal.status.agent_type, queued.method if invoked.call else "__init__"
        attributes: dict[str, str | int] = {
            "perdure.agent.id": journal.agent_id,
            "perdure.agent.type": agent_type,
            "perdure.method": method,
            "perdure.oplog.index": index,
        }
        if queued.schedule and invoked.call:
            attributes["perdure.schedule"] = queued.schedule
        span = self._spans[index] = self._tracer.start_span(
            f"{agent_type}.{method}",
            SpanKind.CONSUMER if queued.due else SpanKind.SERVER,
            self._get_seed(index, invoked),
            invoked.time,
            parse_context(queued.trace_context),
            attributes,
            # A method that keeps scheduling itself would otherwise make one endless trace.
            is_linked=bool(queued.due),
        )
        return span

    def _end_invocation_span(self, time: int, error_type: str | None) -> None:
        _end_span(self._get_invocation_span(), time, error_type)
        self._spans.clear()
        self._invoked_index = 0

    def _get_call_span(self, index: int) -> Span | None:
        if span := self._spans.get(index):
            return span
        start = self._read_entry(index)
        is_traced = isinstance(start, e.Start) and start.function in _KINDS
        return self._start_call_span(index, start) if isinstance(start, e.Start) and is_traced else None

    def _start_call_span(self, index: int, start: e.Start) -> Span:
        name, attributes = _describe_call(start, self._journal.status.agent_type)
        attributes |= {"perdure.agent.id": self._journal.agent_id, "perdure.oplog.index": index}
        parent, seed = self._get_invocation_span(), self._get_seed(index, start)
        span = self._tracer.start_span(name, _KINDS[start.function], seed, start.time, parent, attributes)
        self._spans[index] = span
        return span


def _describe_call(start: e.Start, own_type: str) -> tuple[str, dict[str, str | int]]:
    """Returns the name and the attributes of a host call's span."""
    interface, _, function = start.function.partition(".")
    if interface == "activities":
        name = start.request.partition(" {")[0]
        return f"activity {name}", {"perdure.activity": name}
    if interface == "agents":
        agent_type, method = found.groups() if (found := _CALLEE.match(start.request)) else ("", "")
        callee = f"{own_type if agent_type == 'self' else agent_type}.{method}"
        return f"{'call' if function == 'invoke' else function} {callee}", {"perdure.callee": callee}
    method, _, url = start.request.partition(" ") if interface == "http" else ("GET", "", start.request)
    attributes: dict[str, str | int] = {"http.request.method": method, "url.full": url}
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme in ("https", "wss") else 80)
    except ValueError:
        return method, attributes
    return method, attributes | {"server.address": parts.hostname or "", "server.port": port}


def _record_outcome(span: Span, outcome: object) -> str | None:
    """Sets the attributes that follow from a host call's outcome. Returns the type of its error, if it is one."""
    match outcome:
        case None:
            return e.CANCELLED
        case ("err" | "failed", (str(code), *_)):
            return code
        case ("ok", (int(status), *_)) | ("open", ((int(status), *_), _)):
            span.set_attribute("http.response.status_code", status)
            return str(status) if status >= 400 else None
    return None


def _end_span(span: Span, time: int, error_type: str | None) -> None:
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.end(time * 1000)
