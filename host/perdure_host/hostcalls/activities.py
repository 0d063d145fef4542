"""The interface through which a host call runs the activities of a revision."""

from typing import TYPE_CHECKING, Protocol

import msgspec

if TYPE_CHECKING:
    from ..activities.attempts import AttemptOutcome, AttemptRequest
    from ..activities.process import AttemptListener


class ActivitySpec(msgspec.Struct, frozen=True):
    """An activity in a manifest."""

    name: str
    #: The limit of each attempt, in seconds.
    timeout: float
    #: The JSON of its retry rule.
    retry: str | None = None


class ActivityRunner(Protocol):
    def find_activity(self, revision: int, name: str) -> ActivitySpec | None: ...

    def get_env(self, revision: int) -> dict[str, str]:
        """Returns the revision's environment variables, which are the defaults of its configuration."""

    async def run_attempt(self, revision: int, request: AttemptRequest, listener: AttemptListener) -> AttemptOutcome:
        """Raises ActivitiesNotAllowed if this host may not run the revision's activities."""
