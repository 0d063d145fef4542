"""Generates docs/reference.md from the signatures and docstrings of the public API."""

import dataclasses
import enum
import inspect
import re
import typing
from annotationlib import Format
from pathlib import Path

import perdure
import perdure_host
from perdure_host import errors, testing
from perdure_host.api.operations import OPERATIONS

PAGE = Path(__file__).parents[2] / "docs/reference.md"
COMMAND = "python tests/support/reference.py"
MAX_LINE_LENGTH = 110
#: `Annotated` aliases have no docstring at run time, so theirs is read from the source of these modules.
ALIAS_MODULES = {"Private": "_operations/signature.py", "Transient": "definitions/annotations.py"}
HEADER = f"""# API reference

This page is generated from the source by `{COMMAND}`. [Writing agents](sdk.md),
[the Python API](python.md) and [testing](testing.md) explain these names with examples.
A `Duration` is a number of seconds or a `timedelta`. The SDK also accepts text such as `"100ms"` or `"5m"`.
"""


class SourceText(str):
    """Text that `inspect.Signature` prints without quotes."""

    __repr__ = str.__str__


def format_signature(name, function, *, is_method=False):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = list(signature.parameters.values())[is_method:]
    for index, parameter in enumerate(parameters):
        default = parameter.default
        if parameter.annotation is not parameter.empty:
            parameter = parameter.replace(annotation=SourceText(parameter.annotation))
        if default is not parameter.empty and re.search(r"<.*>", repr(default)):
            parameter = parameter.replace(default=SourceText("..."))
        parameters[index] = parameter
    result = signature.return_annotation
    is_class = function.__name__ == "__init__"
    result = signature.empty if is_class or result is signature.empty else SourceText(result)
    prefix = "class" if is_class else "async def" if inspect.iscoroutinefunction(function) else "def"
    signature = signature.replace(parameters=parameters, return_annotation=result)
    return f"{prefix} {name}{signature.format(max_width=MAX_LINE_LENGTH - len(prefix + name))}"


def format_docstring(text):
    """Convert an `Args:` section to a list, and indented examples to code blocks."""
    paragraphs = []
    for paragraph in text.split("\n\n"):
        if paragraph.startswith("Args:"):
            paragraph = re.sub(r"(?m)^    (\w+):", r"- `\1`:", paragraph.removeprefix("Args:\n"))
        elif paragraph.startswith((" ", "with ")):
            paragraph = f"```python\n{inspect.cleandoc(chr(10) + paragraph)}\n```"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def get_docstring(value):
    # A class does not inherit its description, and `dataclass` generates a signature in place of a missing one.
    text = inspect.cleandoc(value.__doc__ or "") if isinstance(value, type) else inspect.getdoc(value) or ""
    return "" if isinstance(value, type) and text.startswith(f"{value.__name__}(") else text


def list_members(cls):
    """Return the public methods and properties that `cls` and its bases in this project define, in source order."""
    owners = [owner for owner in reversed(cls.__mro__) if owner.__module__.startswith("perdure")]
    members = {name: member for owner in owners for name, member in vars(owner).items() if name[0] != "_"}
    return {
        name: member for name, member in members.items() if isinstance(member, property) or inspect.isroutine(member)
    }


class Reference:
    def __init__(self):
        self.blocks = [HEADER.rstrip()]
        #: The public names that have no docstring.
        self.undocumented = []

    def add_entry(self, level, name, declaration, docstring):
        if not docstring:
            self.undocumented.append(name)
        code = declaration and f"```python\n{declaration}\n```"
        self.blocks += filter(None, [f"{'#' * level} `{name}`", code, format_docstring(docstring)])

    def add_function(self, level, name, function, *, is_method=False):
        variants = typing.get_overloads(function) or [function]
        signatures = [format_signature(name.rpartition(".")[2], each, is_method=is_method) for each in variants]
        self.add_entry(level, name, "\n".join(signatures), get_docstring(function))

    def add_members(self, level, prefix, members):
        for name, member in members.items():
            if isinstance(member, property):
                result = inspect.get_annotations(member.fget, format=Format.STRING)["return"]
                self.add_entry(level, f"{prefix}.{name}", f"{name}: {result}", get_docstring(member))
            else:
                function, is_static = getattr(member, "__func__", member), isinstance(member, staticmethod)
                self.add_function(level, f"{prefix}.{name}", function, is_method=not is_static)

    def add_class(self, name, cls, *, has_constructor=True):
        bases = [base.__name__ for base in cls.__bases__ if issubclass(base, BaseException | enum.Enum)]
        declaration = f"class {cls.__name__}({', '.join(bases)})" if bases else f"class {cls.__name__}"
        lines = []
        if issubclass(cls, enum.Enum):
            lines = list(cls.__members__)
        elif typing.is_typeddict(cls) or (dataclasses.is_dataclass(cls) and cls.__dataclass_params__.init):
            fields = inspect.get_annotations(cls, format=Format.STRING) if has_constructor else {}
            lines = [f"{field}: {annotation}" for field, annotation in fields.items()]
        elif issubclass(cls, errors.PerdureError) and cls is not errors.InvocationError:
            lines = [f'code = "{cls.code}"']
        elif has_constructor and not bases and inspect.isfunction(cls.__init__):
            declaration = format_signature(cls.__name__, cls.__init__, is_method=True)
        if lines:
            declaration = "\n    ".join([f"{declaration}:", *lines])
        self.add_entry(3, name, declaration, get_docstring(cls))
        self.add_members(4, name, list_members(cls))

    def add_alias(self, name):
        source = (Path(perdure.__file__).parent / ALIAS_MODULES[name]).read_text(encoding="utf-8")
        self.add_entry(3, name, f"{name}[T]", re.search(rf'(?m)^{name}: .*\n"""(.*)"""', source)[1])

    def add_module(self, module, prefix=""):
        self.blocks.append(f"## `{module.__name__}`")
        if prefix:
            self.blocks.append(format_docstring(get_docstring(module)))
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if name in ALIAS_MODULES:
                self.add_alias(name)
            elif isinstance(value, type):
                # The SDK creates the instances of these classes.
                is_internal = name in ("Future", "Scheduled", "WebSocket", "Policy", "Predicate", "Headers")
                self.add_class(prefix + name, value, has_constructor=not is_internal)
            elif not inspect.ismodule(value):
                self.add_function(3, prefix + name, value)


def build_reference():
    reference = Reference()
    reference.add_module(perdure)
    for module in (perdure.http, perdure.retry, perdure.websocket):
        reference.add_module(module, module.__name__.removeprefix("perdure.") + ".")
        if module is perdure.http:
            reference.add_class("http.Options", module.Options)

    # The host's classes also have members for Perdure's own use, so only those that the manual names are listed.
    manual = "".join((PAGE.parent / name).read_text(encoding="utf-8") for name in ("python.md", "testing.md"))
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))

    def list_documented_members(cls):
        return {name: member for name, member in list_members(cls).items() if name in documented}

    def add_host_class(cls):
        declaration = format_signature(cls.__name__, cls.__init__, is_method=True)
        reference.add_entry(3, cls.__name__, declaration, get_docstring(cls))
        reference.add_members(4, cls.__name__, list_documented_members(cls))

    reference.blocks.append("## `perdure_host`")
    add_host_class(perdure_host.Host)
    add_host_class(perdure_host.Client)
    reference.add_class("ItemStream", perdure_host.ItemStream, has_constructor=False)
    reference.blocks += ["## Admin operations", "These are the methods of `Host.admin` and `Client.admin`."]
    for name, operation in OPERATIONS.items():
        # A handler's first parameter is the runtime, which is bound like `self`.
        reference.add_function(3, f"admin.{name}", operation.handler, is_method=True)
    reference.blocks.append("## `perdure_host.errors`")
    for name, cls in vars(errors).items():
        if name in documented and isinstance(cls, type) and issubclass(cls, errors.PerdureError):
            reference.add_class(name, cls)
    reference.blocks.append("## `perdure_host.testing`")
    fixture = inspect.unwrap(testing.perdure_host)
    reference.add_entry(3, "perdure_host", "perdure_host: TemporaryHost  # A pytest fixture", get_docstring(fixture))
    add_host_class(testing.TemporaryHost)
    return reference


def render_page():
    return "\n\n".join(build_reference().blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
