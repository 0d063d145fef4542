"""Runs an app's source through the SDK on native Python, with no component and no host."""

import importlib
import json
import sys
import textwrap

from perdure._runtime.runner import Runner
from perdure.definitions.declaration import declarations
from perdure.definitions.definition import resolve_definitions
from perdure.snapshots.lifecycle import SerializedSnapshot

# One line, so that line N of a test's source is line N of its file.
PRELUDE = "import dataclasses, sqlite3, typing; from perdure import *"


class App:
    """One instance of an app whose agent type is named `A`. Each has its own copy of the modules."""

    def __init__(self, directory, source, prelude=PRELUDE):
        self.directory, self.source, self.prelude = directory, source, prelude
        self.file = directory / "native_app.py"
        self.file.write_text(prelude + textwrap.dedent(source), encoding="utf-8")
        declarations.clear()
        sys.modules.pop("native_app", None)
        sys.path.insert(0, str(directory))
        writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            importlib.invalidate_caches()
            self.module = importlib.import_module("native_app")
        finally:
            sys.dont_write_bytecode = writes_bytecode
            sys.path.remove(str(directory))
        self.runner = Runner(resolve_definitions(declarations))
        self.identity = "[]"

    @property
    def instance(self):
        return self.runner._agent.instance

    def identify(self, **arguments):
        return self.runner.identify("A", json.dumps(arguments))

    def create(self, **arguments):
        self.identity = self.identify(**arguments)
        self.runner.create("A", self.identity)
        return self

    def call(self, method, **arguments):
        return json.loads(self.runner.invoke(method, json.dumps(arguments)))

    def save(self):
        """Return the MIME type, the runtime string and the payload."""
        serialized = self.runner.save()
        return serialized.mime_type, serialized.runtime, b"".join(serialized.chunks)

    def load(self, mime_type, runtime, payload):
        self.runner.load("A", self.identity, SerializedSnapshot(mime_type, runtime, [payload]))
        return self

    def restored(self, source=None):
        """Return a new instance of `source`, or of the same source, loaded from this one's snapshot."""
        snapshot = self.save()
        other = App(self.directory, source or self.source, self.prelude)
        other.identity = self.identity
        return other.load(*snapshot)
