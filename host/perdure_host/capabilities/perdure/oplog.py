"""`perdure:agent/oplog`: the replication barrier."""

from ...hostcalls.in_flight import InFlightCall, Job
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...oplog.entries import Effect

oplog = Interface("perdure:agent/oplog@1")


@oplog.declare_effect("commit", Effect.WRITE_LOCAL)
def commit(session: Session, replicas: int) -> Job:
    store = session.services.store

    async def run(in_flight_call: InFlightCall) -> tuple[str, str]:
        # Like every job, this starts after all earlier entries are committed to the primary.
        return "ok", str(await store.wait_for_replicas(replicas))

    return Job(str(replicas), [replicas.to_bytes(4)], run)
