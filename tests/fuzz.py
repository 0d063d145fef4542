"""Fuzzes the parsers with atheris: python tests/fuzz.py [--seconds 60] [PARSER ...]

An input that fails is written to the current directory. Add it to `FOUND` in tests/unit/test_parsers.py.
"""

import multiprocessing
import sys
import tempfile
from pathlib import Path

import atheris
import click

with atheris.instrument_imports(include=["perdure", "perdure_host"]):
    from support.parsers import PARSERS


def fuzz(name, *options):
    atheris.Setup([sys.argv[0], *options], PARSERS[name].check)
    atheris.Fuzz()


@click.command(help=__doc__)
@click.option("--seconds", default=60, show_default=True, help="For each parser.")
@click.option("--seed", default=1, show_default=True)
@click.argument("names", nargs=-1, type=click.Choice(list(PARSERS)))
def main(seconds, seed, names):
    failed = []
    for name in names or PARSERS:
        click.echo(f"Fuzzing {name}")
        with tempfile.TemporaryDirectory() as corpus:
            for number, example in enumerate(PARSERS[name].examples):
                Path(corpus, str(number)).write_bytes(example)
            options = [f"-max_total_time={seconds}", f"-seed={seed}", f"-artifact_prefix={name}-", "-timeout=30"]
            options += ["-verbosity=0", "-print_final_stats=1"]
            # The fuzzer ends its process.
            process = multiprocessing.get_context("fork").Process(target=fuzz, args=(name, corpus, *options))
            process.start()
            process.join()
        if process.exitcode:
            failed.append(name)
    if failed:
        raise click.ClickException(f"these parsers failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
