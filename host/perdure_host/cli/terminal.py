"""Terminal output. Control characters are escaped, so that an agent's text cannot control the terminal."""

import codecs
import re
import sys
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_COLUMN_WIDTH = 60


def escape_control_characters(text: str) -> str:
    """Escapes control characters with JSON's syntax, so that JSON text stays valid and keeps its value."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_newlines(text: str) -> str:
    return escape_control_characters(text).replace("\n", "\\n").replace("\t", "\\t")


def format_json(value: Any) -> str:
    from perdure import codec

    return codec.dumps(value)


class Terminal:
    """Results go to stdout. Guests' output, progress and errors go to stderr."""

    def __init__(self) -> None:
        self._progress: Progress | None = None
        self.interrupt_message = "Interrupted. Run the same command to resume."
        self._column_widths: list[int] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def print_result(self, text: str, end: str = "\n") -> None:
        self.end_progress()
        click.echo(escape_control_characters(text) + end, nl=False)

    def print_json(self, value: Any) -> None:
        self.print_result(format_json(value))

    def print_note(self, text: str, end: str = "\n") -> None:
        self.end_progress()
        click.echo(escape_control_characters(text) + end, nl=False, err=True)

    def print_guest_output(self, agent_id: str, stream: str, data: bytes) -> None:
        self.print_note(self._decoder.decode(data), end="")

    def print_table(self, header: list[str] | None, rows: list[list[str]]) -> None:
        """Prints a table, or continues the previous one if `header` is None. A very long cell overflows its column."""
        cells = [[escape_newlines(cell) for cell in row] for row in ([header, *rows] if header else rows)]
        if header:
            self._column_widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, self._column_widths, strict=True)).rstrip() + "\n" for row in cells)
        self.print_result("".join(lines), end="")

    def show_progress(self, text: str, done: int = 0, total: int | None = None) -> None:
        """Shows a progress indicator until the next output. Without a terminal, prints one line for each stage."""
        if not sys.stderr.isatty():
            if not done:
                click.echo(f"{escape_control_characters(text)}...", err=True)
            return
        if self._progress is None:
            from rich import console, progress

            columns = progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)
            self._progress = progress.Progress(
                *columns,
                progress.TaskProgressColumn(),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            self._progress.add_task("", total=total)
            self._progress.start()
        self._progress.update(
            self._progress.task_ids[0], description=escape_control_characters(text), completed=done, total=total
        )

    def end_progress(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None
