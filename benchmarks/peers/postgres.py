"""An empty PostgreSQL database for one run."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from processes import HOST, Processes, free_port


@contextlib.contextmanager
def scratch_database(url: str) -> Iterator[str]:
    """Made beside the database at `url`, which is left as it is, and dropped afterwards."""
    name, parts = f"benchmark_{uuid.uuid4().hex}", urlsplit(url)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield f"{parts.scheme}://{parts.netloc}/{name}{parts.query and '?'}{parts.query}"
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextlib.asynccontextmanager
async def own_server(tools: Path, processes: Processes) -> AsyncIterator[str]:
    """A new cluster with default settings. It is one of `processes`, so its memory counts."""
    cluster, port = processes.directory / "postgres", free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    if user:
        shutil.chown(processes.directory, user)
    create = [f"{tools}/initdb", "-Atrust", "-Ubench", "-EUTF8", f"-D{cluster}"]
    subprocess.run(create, user=user, cwd=processes.directory, check=True, stdout=subprocess.DEVNULL)
    flags = "-D", cluster, "-h", HOST, "-p", port, "-c", "unix_socket_directories="
    processes.spawn_process("postgres", tools / "postgres", *flags, user=user)
    url = f"postgresql://bench@{HOST}:{port}/postgres"
    try:
        connection = await processes.retry(lambda: psycopg.AsyncConnection.connect(url), psycopg.OperationalError)
        await connection.close()
        yield url
    finally:
        server = processes.children.pop("postgres")
        server.send_signal(signal.SIGQUIT)  # Unlike SIGKILL, this frees its shared memory.
        server.wait()
