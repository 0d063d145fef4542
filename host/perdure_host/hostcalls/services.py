"""The collaborators that host calls share with the rest of the host."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from ..clock import Clock
from ..net.client import HttpClient
from ..settings import Settings
from ..storage.byte_semaphore import ByteSemaphore
from ..storage.store import Store
from ..wasm import MemoryBudget
from .activities import ActivityRunner
from .limiter import RequestLimiter
from .messaging import MessageRouter

if TYPE_CHECKING:
    from ..tracing.tracer import Tracer


class Services(msgspec.Struct, frozen=True, eq=False):
    settings: Settings
    clock: Clock
    store: Store
    http: HttpClient
    #: Called with a short description when a slow step begins.
    on_progress: Callable[[str], None]
    #: Called with an agent's id, the stream's name and the output, once that is committed.
    on_output: Callable[[str, str, bytes], None] | None
    #: A function, because the router delivers to the agents that are constructed with these services.
    get_message_router: Callable[[], MessageRouter]
    #: Likewise, because the runner reads the catalog.
    get_activity_runner: Callable[[], ActivityRunner]
    memory_budget: MemoryBudget
    replay_semaphore: ByteSemaphore
    limiter: RequestLimiter
    #: None while traces are off.
    tracer: Tracer | None
    #: The number of invocations that failed with no waiting caller, by agent type and method.
    background_failure_counts: Counter[tuple[str, str]] = msgspec.field(default_factory=Counter)

    async def fetch_values(self, kind: str) -> dict[str, str]:
        return await self.limiter.committer.run_read(lambda: self.store.list_values(kind))

    @property
    def message_router(self) -> MessageRouter:
        return self.get_message_router()
