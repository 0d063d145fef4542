"""The modules that the guest's standard library has and lacks. It is CPython 3.14 for WASI, whatever the host runs."""

import sys

# How the standard library of a host on Python 3.15 differs.
_GUEST_ONLY = {"sre_compile", "sre_constants", "sre_parse"}
_HOST_ONLY = {"profiling"}
_REMOVED = {
    *("aifc", "asynchat", "asyncore", "audioop", "cgi", "cgitb", "chunk", "crypt", "distutils", "imghdr"),
    *("imp", "lib2to3", "mailcap", "msilib", "nis", "nntplib", "ossaudiodev", "pipes", "smtpd", "sndhdr"),
    *("spwd", "sunau", "telnetlib", "uu", "xdrlib"),
}
NAMES = (sys.stdlib_module_names | _GUEST_ONLY) - _HOST_ONLY

_NOT_IN_WASI = {
    *("bz2", "compression.bz2", "compression.lzma", "compression.zstd", "ctypes", "curses", "ensurepip"),
    *("fcntl", "grp", "idlelib", "lzma", "mmap", "msvcrt", "nt", "pty", "pwd", "readline", "resource"),
    *("syslog", "termios", "tkinter", "tty", "turtle", "turtledemo", "venv", "winreg", "winsound"),
}

# Names that the build itself puts on the guest's path.
PROVIDED = {
    *("perdure", "wit_world", "poll_loop"),
    *("componentize_py_async_support", "componentize_py_runtime", "componentize_py_types"),
}


def is_reserved_name(name: str) -> bool:
    return name in NAMES or name in PROVIDED


def explain_unavailable_module(module: str) -> str | None:
    """Return why the standard library's `module` cannot be imported in an agent, or None for any other module."""
    parts = module.lstrip("_").split(".")
    if module.partition(".")[0] in _REMOVED:
        return f"the module '{module}' is not in Python 3.14, which agents run on"
    if module.partition(".")[0] in NAMES and {parts[0], ".".join(parts[:2])} & _NOT_IN_WASI:
        return (
            f"the module '{module}' does not exist in WebAssembly, where agents run. "
            "Use it only in an @activity, or guard the import with try/except ImportError"
        )
    return None
