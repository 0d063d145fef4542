"""Apps that tests write for themselves."""

import textwrap

AGENT = """\
from perdure import agent


@agent
class Echo:
    def __init__(self, name: str) -> None:
        pass
"""


def write_files(directory, files):
    """`files` maps relative paths to bytes or to indented text. Returns the first one's path."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return directory / next(iter(files))
