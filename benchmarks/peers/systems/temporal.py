"""Temporal: the development server on a SQLite file and one Python worker, called through its gRPC client."""

import uuid
from typing import Any

from processes import HOST, free_port
from temporalio.client import Client, WithStartWorkflowOperation
from temporalio.common import WorkflowIDConflictPolicy

from .base import APPS, System

_FLAGS = (
    "--db-filename=temporal.sqlite",
    "--log-level=error",
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=synchronous=FULL",
    "--dynamic-config-value=frontend.enableServerVersionCheck=false",
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=2000",
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
)


class Temporal(System):
    async def start(self) -> None:
        port = free_port()
        self._address = f"{HOST}:{port}"
        self._counters: set[str] = set()
        command = self.installed / "temporal/bin/temporal", "server", "start-dev", "--headless"
        env = {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        self.processes.spawn_process("server", *command, "--ip", HOST, "--port", port, *_FLAGS, env=env)
        await self.processes.listening(port)
        self._client = await self.processes.retry(lambda: Client.connect(self._address), RuntimeError)
        await self.start_worker()

    async def start_worker(self) -> None:
        self.spawn_python_worker(APPS / "temporal_app.py", self._address)
        await self.mark("ready")

    async def increment(self, key: str) -> int:
        if key in self._counters:
            return int(await self._client.get_workflow_handle(key).execute_update("add", 1))
        self._counters.add(key)
        start: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
            "Counter", 0, id=key, task_queue="bench", id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING
        )
        return int(await self._client.execute_update_with_start_workflow("add", 1, start_workflow_operation=start))

    async def _execute_workflow(self, workflow: str, argument: int) -> Any:
        return await self._client.execute_workflow(workflow, argument, id=uuid.uuid4().hex, task_queue="bench")

    async def steps(self, count: int) -> None:
        await self._execute_workflow("Steps", count)

    async def payload(self, index: int) -> int:
        return int(await self._execute_workflow("Payload", index))

    async def start_parked_invocation(self, count: int) -> None:
        await self._client.start_workflow("Parked", count, id="parked", task_queue="bench")

    async def release(self) -> float:
        handle = self._client.get_workflow_handle("parked")
        await handle.signal("release")
        return float(await handle.result())
