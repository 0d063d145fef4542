"""Hosts on PostgreSQL: what a call costs the database, how soon a dead host's agents answer, and DBOS beside it.

With `--peers DIR`, DBOS is taken from where `peers/compare.py` installed it. `--no-peers` leaves it out.
"""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from measuring import APPS, measure_seconds, report, start_server

from perdure_conformance.postgres import Postgres, fresh_schema
from perdure_conformance.waiting import wait_until_async
from perdure_host import Client, Host
from perdure_host.storage.postgres.schema import SHARDS, get_shard

QUICK = "--quick" in sys.argv
APP = APPS / "basics.py"
_CLIENTS = 64
_WAL_BYTES_A_SECOND = 100e6


class Totals(NamedTuple):
    statements: float
    wal_bytes: float
    stored_bytes: float
    cpu_seconds: float


def read_totals(server: Postgres) -> Totals:
    """Each statement is a transaction. A connection's counts, and its CPU time, are in once it has ended."""
    while server.query("SELECT FROM pg_stat_activity WHERE application_name LIKE 'perdure%'"):
        time.sleep(0.05)
    time.sleep(0.1)
    query = """SELECT xact_commit, pg_current_wal_lsn() - '0/0', pg_database_size(datid)
        FROM pg_stat_database WHERE datname = current_database()"""
    postmaster = psutil.Process(server.pid)
    cpu = sum(sum(process.cpu_times()[:4]) for process in [postmaster, *postmaster.children()])
    return Totals._make([*map(float, server.query(query)[0]), cpu])


async def load(host: Host, clients: int, calls: int) -> None:
    async def client(name: str) -> None:
        counter = host.agent("Counter", name)
        first = await counter.add(1)
        for n in range(1, calls):
            assert await counter.add(1) == first + n

    await asyncio.gather(*(client(f"counter-{n}") for n in range(clients)))


async def measure_costs(server: Postgres, clients: int, calls: int) -> None:
    """The host is in this process. A run of one call each is subtracted, which leaves out the start and the end."""

    async def run(schema: str, calls: int) -> tuple[Totals, float, float]:
        before = read_totals(server)
        async with Host(database=server.url, database_schema=schema) as host:
            await host.deploy(APP)
            await load(host, clients, 1)
            cpu = time.process_time()
            elapsed = await measure_seconds(load(host, clients, calls))
            cpu = time.process_time() - cpu
        return Totals._make(now - then for now, then in zip(read_totals(server), before, strict=True)), elapsed, cpu

    with fresh_schema(server.url) as schema:
        await run(schema, 1)
        (fixed, _, _), (whole, elapsed, host_cpu) = await run(schema, 1), await run(schema, calls)
    each = Totals._make((all_ - part) / clients / (calls - 1) for all_, part in zip(whole, fixed, strict=True))
    label = f"{clients} at a time:"
    report(f"{label} calls through the Python API", clients * calls / elapsed, "calls/s")
    report(f"{label} statements for each call", each.statements, "")
    report(f"{label} write-ahead log for each call", each.wal_bytes, "bytes")
    report(f"{label} tables and indexes for each call", each.stored_bytes, "bytes")
    report(f"{label} the host's CPU time for each call", host_cpu / clients / calls * 1e6, "µs")
    report(f"{label} the database's CPU time for each call", each.cpu_seconds * 1e6, "µs")
    report(f"{label} ceiling for each core of the database", 1 / each.cpu_seconds, "calls/s")
    report(f"{label} ceiling for each 100 MB/s of log", _WAL_BYTES_A_SECOND / each.wal_bytes, "calls/s")


async def measure_failover(server: Postgres, agents: int) -> float:
    """Three servers with default settings. The seconds from SIGKILL until all the dead one's agents answer."""
    with fresh_schema(server.url) as schema, contextlib.ExitStack() as servers:
        env = {"PERDURE_DATABASE_SCHEMA": schema, "PERDURE_TOKEN": "benchmark"}
        (doomed, _), (_, url), _ = (
            servers.enter_context(start_server(str(APP), "--database", server.url, **env)) for _ in range(3)
        )
        query = f"SELECT port, array_agg(number) FROM {schema}.shards JOIN {schema}.hosts USING (epoch) GROUP BY port"

        def get_balanced_leases() -> dict[int, list[int]] | None:
            held = dict(server.query(query))
            return held if len(held) == 3 and sum(map(len, held.values())) == SHARDS else None

        await wait_until_async(get_balanced_leases)
        async with Client(url, "benchmark") as client:
            names = [f"counter-{n}" for n in range(agents)]
            await asyncio.gather(*(client.agent("Counter", name).add(1) for name in names))
            ports = {connection.laddr.port for connection in psutil.Process(doomed.pid).net_connections("tcp")}
            (shards,) = (
                shards for port, shards in (await wait_until_async(get_balanced_leases)).items() if port in ports
            )
            orphans = [client.agent("Counter", name) for name in names if get_shard(f'Counter("{name}")') in shards]
            doomed.kill()
            began = time.perf_counter()
            assert set(await asyncio.gather(*(orphan.add(1) for orphan in orphans))) == {2}
            return time.perf_counter() - began


def beside_dbos(server: Postgres) -> None:
    given = sys.argv[sys.argv.index("--peers") :][:2] if "--peers" in sys.argv else []
    options = ["-s", "perdure-postgres", "-s", "dbos-postgres", "-w", "throughput", "--database", server.url, *given]
    with tempfile.NamedTemporaryFile() as figures:
        command = [sys.executable, str(Path(__file__).parent / "peers/compare.py"), "--json", figures.name, *options]
        subprocess.run(command + ["--quick"] * QUICK, check=True, stdout=subprocess.DEVNULL)
        ours, theirs = (statistics.median(run["throughput"] for run in runs) for runs in json.load(figures).values())
    report(f"one server over HTTP, {_CLIENTS} clients", ours, "calls/s")
    report("DBOS in its own process, on the same PostgreSQL", theirs, "calls/s")
    report("the ratio", ours / theirs, "times")


async def main() -> None:
    with Postgres() as server:
        await measure_costs(server, 1, 500 if QUICK else 5000)
        await measure_costs(server, _CLIENTS, 100 if QUICK else 1000)
        times = [await measure_failover(server, 300) for _ in range(1 if QUICK else 3)]
        report("until a killed server's 100 or so agents have all answered, at worst", max(times), "s")
        if "--no-peers" not in sys.argv:
            beside_dbos(server)


if __name__ == "__main__":
    asyncio.run(main())
