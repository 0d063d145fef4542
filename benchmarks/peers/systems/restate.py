"""Restate: one server with one partition, and one Python worker on the fastest ASGI server that works with it."""

import psutil
from json_client import HttpError, JsonClient
from processes import HOST, free_port

from .base import System

_UVICORN = "-m uvicorn --http zttp --http2 --loop uvloop --lifespan off --no-access-log"
_CONFIG = """
disable-telemetry = true
listen-mode = "tcp"
bind-ip = "{host}"
advertised-host = "{host}"
bind-port = {node}
default-num-partitions = 1
log-filter = "warn"
admin.bind-address = "{host}:{admin}"
ingress.bind-address = "{host}:{ingress}"
"""


class Restate(System):
    def prepare_app(self) -> None:
        if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
            raise SystemExit("Restate checks for updates even with telemetry off, so it runs only through compare.py")

    async def start(self) -> None:
        ports = {name: free_port() for name in ("node", "admin", "ingress")}
        self._worker_port = free_port()
        config = self.processes.directory / "restate.toml"
        config.write_text(_CONFIG.format(host=HOST, **ports))
        # The native binary, without the Node launcher that npm puts in front of it.
        binary = next(self.installed.glob("restate/node_modules/*/*/bin/restate-server"))
        self.processes.spawn_process("server", binary, "--no-logo", "--config-file", config)
        await self.start_worker()
        admin, self._ingress = JsonClient(ports["admin"]), JsonClient(ports["ingress"])
        deployment = {"uri": f"http://{HOST}:{self._worker_port}"}
        await self.processes.retry(lambda: admin.call("/deployments", deployment), OSError, HttpError)

    async def first_answer(self) -> int:
        # The ingress refuses calls until it has learnt of the deployment.
        return await self.processes.retry(super().first_answer, OSError, HttpError)

    async def start_worker(self) -> None:
        self.spawn_python_worker(*_UVICORN.split(), "--host", HOST, "--port", self._worker_port, "restate_app:app")
        await self.processes.listening(self._worker_port)

    async def increment(self, key: str) -> int:
        return int(await self._ingress.call(f"/counter/{key}/add", 1))

    async def steps(self, count: int) -> None:
        await self._ingress.call("/jobs/steps", count)

    async def payload(self, index: int) -> int:
        return int(await self._ingress.call("/jobs/payload", index))

    async def start_parked_invocation(self, count: int) -> None:
        await self._ingress.call("/parked/one/run/send", count)

    async def release(self) -> float:
        await self._ingress.call("/parked/one/release", True)
        return float(await self._ingress.call("/restate/workflow/parked/one/attach"))
