"""Writes the parts of the docs that come from the code: the rules' titles, host calls, entries and conformance agents.

python -m perdure_conformance.tables docs/specification.md docs/conformance.md
"""

import ast
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import msgspec

from perdure_host.api.views import get_entry_kind
from perdure_host.capabilities import TABLE
from perdure_host.oplog import entries as e

from .external_guest import CORE, agent_types
from .rules import RULES

#: Begins a rule's paragraph.
LABEL = re.compile(r"^\*\*([A-Z]\d+)\b.*?\*\*", re.M)
GENERATED = re.compile(r"(<!-- generated: (.*?) -->\n).*?(?=<!-- end -->)", re.S)


def _host_calls() -> Iterator[str]:
    functions: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for name, call in sorted(TABLE.items()):
        interface, _, function = name.partition("#")
        functions[interface, call.kind].append(f"`{function.removeprefix('[method]')}`")
    yield "| Interface | Class | Functions |\n| --- | --- | --- |"
    for (interface, kind), names in sorted(functions.items()):
        yield f"| `{interface}` | {kind} | {', '.join(names)} |"


def _format_field(field: msgspec.structs.FieldInfo) -> str:
    annotation = field.type.__name__ if inspect.isclass(field.type) else str(field.type)
    default = "" if field.required else f" = {field.default!r}"
    return "`{}`".format(re.sub(r"(\w+\.)+", "", f"{field.name}: {annotation}{default}").replace("|", r"\|"))


def _build_entry_table() -> Iterator[str]:
    yield "| Tag | Kind | Step | Fields after `time` |\n| --- | --- | --- | --- |"
    for cls in get_args(e.AnyEntry):
        fields = msgspec.structs.fields(cls)
        kind, step = get_entry_kind(cls(*[None] * len(fields))), "yes" * issubclass(cls, e.Step)
        yield f"| {cls.__struct_config__.tag} | `{kind}` | {step} | {', '.join(map(_format_field, fields[1:]))} |"


def _format_signature(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    return f"({ast.unparse(function.args).removeprefix('self').removeprefix(', ')})".replace("=", " = ")


def _format_docstring(node: ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    return " ".join((ast.get_docstring(node) or "").split())


def _build_agent_table() -> Iterator[str]:
    names = agent_types(CORE)
    for node in (node for file in sorted(CORE.glob("*.py")) for node in ast.parse(file.read_bytes()).body):
        if not (isinstance(node, ast.ClassDef) and node.name in names):
            continue
        methods = {f.name: f for f in node.body if isinstance(f, ast.FunctionDef | ast.AsyncFunctionDef)}
        parameters = _format_signature(methods["__init__"]) if "__init__" in methods else ""
        options = ast.unparse(node.decorator_list[0]).removeprefix("agent")[1:-1]
        yield f"\n**`{node.name}{parameters}`**{f', with `{options}`' if options else ''}. {_format_docstring(node)}"
        if documented := [method for method in methods.values() if _format_docstring(method)]:
            yield "\n| Method | Does |\n| --- | --- |"
            yield from (
                f"| `{method.name}{_format_signature(method)}` | {_format_docstring(method)} |" for method in documented
            )
    yield ""


def regenerate_page(page: str) -> str:
    parts = {"host calls": _host_calls, "entries": _build_entry_table, "agents": _build_agent_table}
    page = GENERATED.sub(lambda found: found[1] + "".join(f"{row}\n" for row in parts[found[2]]()), page)
    return LABEL.sub(lambda label: f"**{label[1]}. {RULES[label[1]]}.**", page)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(regenerate_page(path.read_text(encoding="utf-8")), encoding="utf-8")
