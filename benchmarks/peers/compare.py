"""Runs Perdure, Restate, DBOS and Temporal side by side, and prints the ratios. See README.md."""

import json
import os
import subprocess
import sys
from pathlib import Path

import click
import installing
import table
from workloads import WORKLOADS

_HERE = Path(__file__).resolve().parent
#: Each system, with the parts that must be installed for it.
_SYSTEMS = {
    "perdure": [],
    "restate": ["python", "restate"],
    "dbos": ["python"],
    "dbos-postgres": ["python", "postgres"],
    "temporal": ["python", "temporal"],
    "perdure-postgres": ["postgres"],
}


def _loopback_only() -> list[str]:
    """Returns a command prefix that runs the command in its own network namespace, so that no telemetry can leave."""
    rights = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    return [
        "unshare",
        *rights,
        "--net",
        "sh",
        "-c",
        'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up && exec "$@"',
        "sh",
    ]


def _measure_system(
    system: str, installed: Path, database: str | None, names: tuple[str, ...], quick: bool
) -> dict[str, float]:
    python = installing.get_peers_python(installed) if "python" in _SYSTEMS[system] else sys.executable
    prefix = [] if database and "postgres" in _SYSTEMS[system] else _loopback_only()
    order = {"system": system, "installed": str(installed), "database": database, "names": names, "quick": quick}
    # Perdure runs with its default settings, regardless of the shell's variables.
    env = {
        name: text for name, text in os.environ.items() if name == "PERDURE_CACHE" or not name.startswith("PERDURE_")
    }
    with subprocess.Popen(
        [*prefix, python, _HERE / "measure.py"], env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as run:
        output, _ = run.communicate(json.dumps(order))
    if run.returncode:
        raise click.ClickException(f"the run of {system} failed; the reason is above")
    return dict(json.loads(output))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("-s", "--system", "systems", type=click.Choice(_SYSTEMS), multiple=True, default=list(_SYSTEMS)[:-1])
@click.option("-w", "--workload", "names", type=click.Choice(WORKLOADS), multiple=True, default=list(WORKLOADS)[:-1])
@click.option("--runs", type=click.IntRange(1), default=3, help="The table shows their medians.")
@click.option("--quick", is_flag=True, help="One run at tiny sizes, to see that everything works.")
@click.option("--database", metavar="URL", help="A PostgreSQL server to use in place of a new one.")
@click.option(
    "--peers",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=_HERE.parent.parent / "build/peers",
    show_default="build/peers",
    help="Where the peers are installed.",
)
@click.option(
    "--json", "figures", type=click.Path(dir_okay=False, path_type=Path), help="A file for every run's figures."
)
def main(
    systems: tuple[str, ...],
    names: tuple[str, ...],
    runs: int,
    quick: bool,
    database: str | None,
    peers: Path,
    figures: Path | None,
) -> None:
    parts = {part for system in systems for part in _SYSTEMS[system]}
    installing.install(peers, sorted(parts - {"postgres"} if database else parts))
    results: dict[str, list[dict[str, float]]] = {system: [] for system in systems}
    # The systems alternate, so that a change in the machine's load affects all equally.
    for run in range(1 if quick else runs):
        for system, found in results.items():
            click.echo(f"run {run + 1}: {system}", err=True)
            found.append(_measure_system(system, peers, database, names, quick))
            if figures:
                figures.write_text(json.dumps(results, indent=1))
    table.print_table(results)
    if quick:
        click.echo("These runs were at tiny sizes, so their figures mean little.")


if __name__ == "__main__":
    main()
