"""A component's description of its agent types."""

from typing import Annotated, Any, Literal

import msgspec

from ..build.errors import OverlayFailed
from ..build.schedules import DeclaredSchedule, find_schedule_failure
from ..errors import InvalidComponent, NotFound
from ..hostcalls.activities import ActivitySpec

Name = Annotated[str, msgspec.Meta(pattern=r"\A[^\W\d]\w*\Z")]


class Parameter(msgspec.Struct, frozen=True):
    name: str
    schema: Any = {}
    required: bool = True
    keyword_only: bool = False
    #: The JSON types of which the guest accepts every value unchanged, so that the host can skip validation.
    plain: frozenset[str] = frozenset()


class Schedule(msgspec.Struct, frozen=True):
    expression: str
    timezone: str = "UTC"


class Method(msgspec.Struct, frozen=True):
    name: Name
    parameters: list[Parameter] = []
    result: Any = {}
    #: Whether it is read-only, and answered by the `query` export or inside `calls.wait`.
    query: bool = False
    doc: str | None = None
    #: Whether it is a generator. `result` then describes the array of its items.
    stream: bool = False
    webhook: bool = False
    schedules: list[Schedule] = []


class Policy(msgspec.Struct, frozen=True):
    kind: Literal["disabled", "default", "every", "periodic"] = "disabled"
    every: int = 0
    seconds: float = 0


class AgentType(msgspec.Struct, frozen=True):
    name: Name
    parameters: list[Parameter] = []
    methods: list[Method] = []
    snapshot: Policy = Policy()
    ephemeral: bool = False
    #: The version of its saved state, if the guest declares one.
    version: int | None = None
    #: After how many idle seconds an agent is deleted, and for how many its history is kept. None is for ever.
    retention: Annotated[float, msgspec.Meta(gt=0, le=4e9)] | None = None
    history_retention: Annotated[float, msgspec.Meta(gt=0, le=4e9)] | None = None
    doc: str | None = None

    def get_method(self, name: str) -> Method:
        for method in self.methods:
            if method.name == name:
                return method
        method_names = ", ".join(method.name for method in self.methods) or "none"
        raise NotFound(f"{self.name} has no method {name!r}; its methods are: {method_names}")


class Manifest(msgspec.Struct, frozen=True):
    agents: list[AgentType]
    schemas: dict[str, Any] = {}
    mounts: list[str] = []
    warnings: list[str] = []
    activities: list[ActivitySpec] = []
    #: Whether the guest handles the cancellation of a running invocation.
    cancellable: bool = False
    #: Whether the guest answers a query that has no method with its state.
    state_query: bool = False
    #: Whether the guest loads its code in the first call of an export, which then must be `inspect`.
    loads_lazily: bool = False


class _OverlayReport(msgspec.Struct):
    """The members of an interpreter's `describe` result that a full build writes to its staging directory."""

    failure: dict[str, Any] | None = None
    declared_schedules: list[DeclaredSchedule] = []


def parse_manifest(text: str) -> Manifest:
    try:
        report = msgspec.json.decode(text, type=_OverlayReport)
        if failure := report.failure or find_schedule_failure(report.declared_schedules):
            raise OverlayFailed(failure)
        manifest = msgspec.json.decode(text, type=Manifest)
    except msgspec.DecodeError as error:
        raise InvalidComponent(f"the component's manifest is malformed: {error}") from None
    for agent in manifest.agents:
        if agent.ephemeral and agent.snapshot.kind != "disabled":
            raise InvalidComponent(
                f"{agent.name} is ephemeral and has a snapshot policy; remove the policy or make it durable"
            )
        if private_names := [method.name for method in agent.methods if method.name.startswith("_")]:
            raise InvalidComponent(f"{agent.name}.{private_names[0]} cannot be a method: its name makes it private")
        for method in agent.methods:
            if method.schedules:
                _check_schedules(f"{agent.name}.{method.name}", method)
    return manifest


def _check_schedules(name: str, method: Method) -> None:
    from ..replay.cron import check_schedule

    if method.query or any(parameter.required for parameter in method.parameters):
        raise InvalidComponent(f"{name} has a schedule, so it cannot be a query or have a required parameter")
    try:
        for schedule in method.schedules:
            check_schedule(schedule.expression, schedule.timezone)
    except ValueError as error:
        raise InvalidComponent(f"the schedule of {name}: {error}") from None
