"""The result types of operations. They are plain dicts at run time, and their keys are public. Times are ISO 8601."""

from typing import Any, NotRequired, TypedDict

#: An oplog entry. It has `index`, `time` and `kind`, and further keys that depend on the kind.
type EntryInfo = dict[str, Any]


class DeployResult(TypedDict):
    revision: int
    new: bool
    types: list[str]
    warnings: list[str]


class RevisionInfo(TypedDict):
    revision: int
    time: str
    types: list[str]


class AgentSummary(TypedDict):
    id: str
    status: str
    revision: int


class InvocationInfo(TypedDict):
    index: int
    method: str
    key: str | None
    running: bool


class ScheduledInvocationInfo(InvocationInfo):
    due: str


class ScheduleInfo(TypedDict):
    method: str
    expression: str
    timezone: str
    #: The next occurrence, which is in the past while it is overdue. None until the constructor has succeeded.
    next: str | None


class FailureInfo(TypedDict):
    index: int
    time: str
    method: str
    key: str | None
    code: str
    type: str
    message: str
    traceback: str


class SnapshotsInfo(TypedDict):
    usable: list[int]
    baseline: int | None
    skipped: str | None


class RecoveryInfo(TypedDict):
    snapshot: int | None
    replayed: int


class UpdateOutcome(TypedDict):
    #: The target revision. None if the update failed before the newest revision was looked up.
    to: int | None
    mode: str
    #: `succeeded`, `failed`, `pending` or `unchanged`.
    status: str
    code: str | None
    details: str | None


class UpdateInfo(UpdateOutcome):
    time: str


class UpdateResult(UpdateOutcome):
    id: str


class AgentInfo(TypedDict):
    id: str
    type: str
    status: str
    revision: int
    created: str
    entries: int
    #: The index before which history was dropped, or 0.
    compacted: int
    invocations: int
    pending: int
    calls: list[InvocationInfo]
    timers: int
    scheduled: list[ScheduledInvocationInfo]
    schedules: list[ScheduleInfo]
    waiting_for: list[EntryInfo]
    wake_at: str | None
    failure: str | None
    last_failure: FailureInfo | None
    problem: str | None
    snapshots: SnapshotsInfo
    updates: list[UpdateInfo]
    recovery: RecoveryInfo
    newest_revision: int


class EntryPage(TypedDict):
    entries: list[EntryInfo]
    #: The index at which the next page starts.
    next: int
    done: bool


class LogPage(TypedDict):
    output: list[EntryInfo]
    next: int
    done: bool


class Outline(TypedDict):
    groups: list[str]
    #: One digit for each entry: the index of its group in `groups`.
    marks: str
    #: The first and last index of each reverted range.
    reverted: list[tuple[int, int]]
    done: bool


class EntrySummary(TypedDict):
    index: int
    time: str
    kind: str
    subject: str
    text: str
    #: For an outcome, the time since its invocation was queued or its host call started.
    seconds: NotRequired[float]


class FileInfo(TypedDict):
    path: str
    type: str
    size: int


class RevertResult(TypedDict):
    id: str
    to: int
    revision: int
    #: The number of invocations that remain queued.
    queued: int
    dropped: list[EntryInfo]
    #: The reverted remote writes, whose effects remain.
    not_undone: list[EntryInfo]


class RevertPreview(TypedDict):
    to: int
    revision: int
    invocation_count: int
    #: The first 20 invocations that would be undone.
    invocations: list[EntrySummary]
    write_count: int
    #: The first 20 remote writes of those invocations.
    writes: list[EntrySummary]


class ParameterInfo(TypedDict):
    name: str
    schema: Any
    required: bool


class MethodInfo(TypedDict):
    name: str
    doc: str | None
    query: bool
    parameters: list[ParameterInfo]


class MethodList(TypedDict):
    #: The `target` of `call` and `send` that names this agent.
    target_json: str
    methods: list[MethodInfo]
    #: The definitions that a `$ref` names.
    schemas: dict[str, Any]


class StreamStart(TypedDict):
    agent: str
    #: The result as JSON, or None if the method is a generator.
    result: str | None


class CompactionResult(TypedDict):
    id: str
    #: The index before which history is dropped, or 0.
    to: int
    reason: str | None


class GarbageResult(TypedDict):
    revisions: list[int]
    freed_bytes: int


class InvocationSummary(TypedDict):
    agent: str
    method: str
    time: str
    #: The index of its outcome in the agent's oplog.
    index: int
    key: str | None
    #: The `code`, `type`, `message` and `traceback` of an invocation with no result.
    error: NotRequired[dict[str, str]]


class InvocationPage(TypedDict):
    invocations: list[InvocationSummary]
    #: None after the last page.
    next: tuple[int, int] | None


class ForkResult(TypedDict):
    id: str
    at: int


class SecretInfo(TypedDict):
    name: str
    hosts: list[str]


class RetryRuleInfo(TypedDict):
    name: str
    priority: int
    policy: str
    when: str | None
