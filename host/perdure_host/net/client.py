"""Outgoing connections: the interface for the rest of the host."""

from typing import TYPE_CHECKING

from ..settings import Settings
from ..time_slices import import_on_thread
from .guard import Guard

if TYPE_CHECKING:
    from .pool import Pool
    from .response_stream import ResponseStream
    from .sockets import Socket


class HttpClient:
    """Creates its pool at the first request, since importing the HTTP libraries would double a command's run time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._guard = Guard(settings.allow_net)
        self._pool: Pool | None = None
        #: WebSockets, by the agent's id and the guest's name for each. They do not need the agent in memory.
        self.sockets: dict[str, dict[str, Socket]] = {}
        #: Responses that are being streamed, by the agent's id and the index of the request's Start.
        self.streams: dict[str, dict[int, ResponseStream]] = {}

    async def open_pool(self) -> Pool:
        await import_on_thread(f"{__package__}.pool")
        if self._pool is None:
            from .pool import Pool

            self._pool = Pool(self._guard, self._settings.max_payload_bytes, self._settings.max_connections)
        return self._pool

    def close_agent_sockets(self, agent_id: str) -> None:
        """Closes an agent's WebSockets and response streams abruptly, as a crash would."""
        for socket in self.sockets.pop(agent_id, {}).values():
            socket.drop()
        for stream in self.streams.pop(agent_id, {}).values():
            stream.close()

    async def close(self) -> None:
        for agent_id in [*self.sockets, *self.streams]:
            self.close_agent_sockets(agent_id)
        if self._pool:
            await self._pool.close()
