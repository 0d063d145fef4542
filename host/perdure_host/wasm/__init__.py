"""The only importer of wasmtime: compiling, linking, and running guests on fibers."""

from .engine import Compiler, Component, format_target, load_compiled
from .instance import Instance, Supervisor
from .interrupts import defer_interrupts
from .linear_memory import MemoryImage
from .memory import MemoryAccount, MemoryBudget, MemoryReclaimed
from .program import Import, Program

__all__ = [
    "Compiler",
    "Component",
    "Import",
    "Instance",
    "MemoryAccount",
    "MemoryBudget",
    "MemoryImage",
    "MemoryReclaimed",
    "Program",
    "Supervisor",
    "defer_interrupts",
    "format_target",
    "load_compiled",
]
