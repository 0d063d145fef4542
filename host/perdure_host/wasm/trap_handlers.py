"""Keeps wasmtime's signal handlers installed.

A guest traps by raising one of these signals, and wasmtime installs its handlers once, with the first engine.
`faulthandler.enable()` replaces them and `faulthandler.disable()` may remove them, after which a trap would end the
process. Wasmtime passes a signal that no guest raised to the handler that it found, so reinstalling its own is safe.
"""

import ctypes
import faulthandler
import signal

_SIGNALS = (signal.SIGILL, signal.SIGSEGV, signal.SIGFPE, signal.SIGBUS)
# Larger than `struct sigaction`, whose first member is the handler on every supported platform.
_Action = ctypes.c_uint64 * 32
# PyDLL keeps the GIL, which is cheaper than releasing it and protects `_current`.
_sigaction = ctypes.PyDLL(None).sigaction
_saved: dict[int, ctypes.Array[ctypes.c_uint64]] = {}
_current = _Action()
_ILLEGAL_INSTRUCTION = int(signal.SIGILL)
# Whether `faulthandler` was enabled at the latest check.
_was_enabled = False


def save_trap_handlers() -> None:
    """Records the installed handlers as wasmtime's. Only the call right after the first engine's creation counts."""
    global _was_enabled
    if not _saved:
        _was_enabled = faulthandler.is_enabled()
        for number in map(int, _SIGNALS):
            _saved[number] = _Action()
            _sigaction(number, None, _saved[number])


def restore_trap_handlers() -> None:
    """Reinstalls wasmtime's handlers if they were replaced. Costs a system call while `faulthandler` is enabled."""
    global _was_enabled
    if not (_was_enabled or faulthandler.is_enabled()):
        return
    _was_enabled = faulthandler.is_enabled()
    _sigaction(_ILLEGAL_INSTRUCTION, None, _current)
    if _current[0] != _saved[_ILLEGAL_INSTRUCTION][0]:
        for number, action in _saved.items():
            _sigaction(number, action, None)
