"""Reports each line of the app to the host before it runs. Only an instance that locates a divergence does this."""

import sys
from types import CodeType, FrameType

from perdure._introspection.code import is_app_file
from perdure._runtime import bindings
from perdure._runtime.failures import sanitize_text
from perdure.definitions.source import strip_mount_prefix

# One of the two ids that CPython reserves for no kind of tool.
_TOOL_ID = 4
# Where componentize-py mounts the bindings that it generates, and its own modules.
_GENERATED_PREFIXES = ("/world/", "/bundled/")


def _is_traced_file(path: str) -> bool:
    return is_app_file(path) and not path.startswith(_GENERATED_PREFIXES)


def _report_app_frame(frame: FrameType | None) -> None:
    """Report `frame` or, if a library owns it, its nearest caller in the app."""
    while frame and not _is_traced_file(frame.f_code.co_filename):
        frame = frame.f_back
    if frame:
        file, function = strip_mount_prefix(frame.f_code.co_filename), frame.f_code.co_qualname
        bindings.updates.report_location(sanitize_text(f"{file}:{frame.f_lineno}, in {function}"))


def _on_line_or_resume(code: CodeType, *_: object) -> object:
    if not _is_traced_file(code.co_filename):
        return sys.monitoring.DISABLE
    _report_app_frame(sys._getframe(1))
    return None


def _on_return(code: CodeType, *_: object) -> object:
    if not _is_traced_file(code.co_filename):
        return sys.monitoring.DISABLE
    # The caller continues in the middle of its line.
    _report_app_frame(sys._getframe(1).f_back)
    return None


def trace_locations() -> None:
    monitoring, events = sys.monitoring, sys.monitoring.events
    monitoring.use_tool_id(_TOOL_ID, "perdure")
    monitoring.register_callback(_TOOL_ID, events.LINE, _on_line_or_resume)
    monitoring.register_callback(_TOOL_ID, events.PY_RESUME, _on_line_or_resume)
    monitoring.register_callback(_TOOL_ID, events.PY_RETURN, _on_return)
    monitoring.set_events(_TOOL_ID, events.LINE | events.PY_RESUME | events.PY_RETURN)
