"""`perdure conformance`. The suite depends on the host package, so it runs as a separate program."""

import os
import sys

import click


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def conformance(arguments: tuple[str, ...]) -> None:
    """Check this host, a store, a server or a guest against the specification."""
    # With -P, a file in the working directory cannot shadow a module.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "perdure_conformance", *arguments])
