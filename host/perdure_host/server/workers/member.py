"""A worker process of `serve --workers`: an ordinary server that reports to its supervisor."""

import asyncio
import logging
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from ...api.host import Host
from ...time_slices import resolve_future
from .. import lifecycle
from ..metrics import Family, Metrics
from .channel import Channel, MetricsRequest, MetricsResponse, Ready, Start

_log = logging.getLogger("perdure")


class SupervisorClient:
    def __init__(self, channel: Channel, start: Start) -> None:
        self._channel = channel
        self.start = start
        self._metrics: Metrics | None = None
        self._metrics_waiters: deque[asyncio.Future[list[Family]]] = deque()
        self._reader_task = asyncio.create_task(self._read_messages())

    @classmethod
    async def connect(cls, descriptor: int) -> SupervisorClient:
        os.set_inheritable(descriptor, False)
        channel = await Channel.open(socket.socket(fileno=descriptor))
        if not isinstance(start := await channel.receive_message(), Start):
            raise SystemExit(1)
        os.set_inheritable(start.listener_descriptor, False)
        return cls(channel, start)

    async def serve(self, deploy: Callable[[Host, str], Awaitable[None]], **hooks: Any) -> None:
        """Runs the server until SIGTERM or SIGINT. `hooks` are keywords of `Host`."""

        async def prepare_host(host: Host, mark_ready: Callable[[], None]) -> None:
            activities = host.runtime.activities
            for digest in self.start.trusted_digests:
                activities.trust_archive(digest)
            if self.start.app:
                await deploy(host, self.start.app)
            mark_ready()
            self._channel.send_message(Ready(frozenset(activities.trusted_digests)))

        await lifecycle.serve(
            self.start.settings,
            prepare_host,
            lambda url, token: None,
            shared_listener=socket.socket(fileno=self.start.listener_descriptor),
            on_metrics_created=self._attach_metrics,
            **hooks,
        )

    def _attach_metrics(self, metrics: Metrics) -> None:
        self._metrics, metrics.fetch_combined_families = metrics, self._fetch_combined_families

    async def _fetch_combined_families(self) -> list[Family]:
        waiter: asyncio.Future[list[Family]] = asyncio.get_running_loop().create_future()
        self._metrics_waiters.append(waiter)
        self._channel.send_message(MetricsRequest())
        return await waiter

    async def _read_messages(self) -> None:
        try:
            while message := await self._channel.receive_message():
                if isinstance(message, MetricsResponse):
                    resolve_future(self._metrics_waiters.popleft(), message.families, None)
                else:
                    self._channel.send_message(MetricsResponse(self._metrics.list_families() if self._metrics else []))
        except Exception:
            _log.exception("the worker failed to answer its supervisor")
        # A supervisor waits for its workers unless it was killed. They then stop as if they had been killed with it.
        os._exit(1)
