"""Counts changes to process-wide state, which an operation's outcome cannot record and the mutation guard cannot find.

That state is the working directory, the environment, file descriptor positions, logs other than stderr, and the cookies
of a session that was opened outside the operation. Replay runs a body that changed it again, against its recorded host
calls.
"""

import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

change_count = 0
#: The number of operation bodies that are running.
running_body_count = 0


def _wrap_with_counter(function: Callable[..., Any], should_count: Callable[[Any], bool]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_and_count(*args: Any, **kwargs: Any) -> Any:
        global change_count
        change_count += should_count(args[0] if args else None)
        return function(*args, **kwargs)

    return call_and_count


def install_patches() -> None:
    for name in ("chdir", "putenv", "unsetenv", "read", "write", "lseek"):
        # Like the built-in function, it must not bind as a method when it is a class attribute.
        setattr(os, name, staticmethod(_wrap_with_counter(getattr(os, name), lambda _: True)))
    logging.Handler.handle = _wrap_with_counter(logging.Handler.handle, _is_stateful_handler)  # type: ignore[method-assign]


def _is_stateful_handler(handler: logging.Handler) -> bool:
    if type(handler) is logging.StreamHandler or handler is logging.lastResort:
        return handler.stream not in (sys.__stdout__, sys.__stderr__)  # type: ignore[attr-defined]
    return True


def patch_cookiejar(cookiejar: Any) -> None:
    """Count changes to cookie jars. A jar that a body created is exempt, since replay may have skipped that body."""
    jar_class, construct = cookiejar.CookieJar, cookiejar.CookieJar.__init__

    @functools.wraps(construct)
    def construct_marked(jar: Any, *args: Any, **kwargs: Any) -> None:
        construct(jar, *args, **kwargs)
        jar._outlives_bodies = not running_body_count

    jar_class.__init__, jar_class._outlives_bodies = construct_marked, False
    for name in ("set_cookie", "clear"):
        setattr(jar_class, name, _wrap_with_counter(getattr(jar_class, name), lambda jar: jar._outlives_bodies))
