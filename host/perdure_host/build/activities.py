"""Splits an app that has activities into the source for the guest and the archive for worker processes."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from perdure_host.build import stdlib
from perdure_host.build.app import App, describe_missing_module
from perdure_host.build.errors import BuildError
from perdure_host.build.layout import Module
from perdure_host.build.scan import Import, Scan

if TYPE_CHECKING:
    from perdure_host.activities.source import SourceMetadata

_MENTIONS_ACTIVITY = re.compile(rb"\bactivity\b")


class NativeApp(App):
    """All of the app's own modules and files, whether or not they can run in a guest. It adds no dependency."""

    def get_scans(self) -> dict[Module, Scan]:
        return self._scans

    def _follow_import(self, statement: Import, importer: Module) -> None:
        try:
            super()._follow_import(statement, importer)
        except BuildError as error:
            # A missing package is reported by the guest's pass if an agent needs it, and otherwise at deployment.
            if not str(error).endswith(describe_missing_module(statement.module.partition(".")[0])):
                raise

    def _add_import(self, statement: Import) -> str | None:
        top, environment = statement.module.partition(".")[0], self._dependencies.environment
        if not top:
            return super()._add_import(statement)
        if stdlib.is_reserved_name(top):
            return None
        if self._is_own_module(statement.module):
            return self._add_own_module(statement)
        return None if environment.find_module(top) else describe_missing_module(top)


class ActivitySplit:
    """If the app has no activities, `guest_sources` is empty and `metadata` is None."""

    def __init__(self, app: NativeApp, sources: dict[Module, bytes]) -> None:
        self._app = app
        #: The guest's form of each of the app's modules.
        self.guest_sources: dict[Path, bytes] = {}
        self.metadata: SourceMetadata | None = None
        self._shared_imports: dict[str, str] = {}
        if any(b"perdure" in source and _MENTIONS_ACTIVITY.search(source) for source in sources.values()):
            self._split_sources(sources)

    def _split_sources(self, sources: dict[Module, bytes]) -> None:
        from perdure_host.activities.source import SourceMetadata
        from perdure_host.build.guest_source import rewrite_source
        from perdure_host.build.partition import Partition
        from perdure_host.build.statement_graph import ACTIVITY, StatementGraph

        graph = StatementGraph(sources)
        modules = {
            statement.module.name: self._get_relative_path(statement.module)
            for statement in graph.statements
            if statement.scan.activities or ACTIVITY in statement.external_names
        }
        if not modules:
            return
        partition = Partition(graph, (entry.name for entry in self._app.entries))
        statements_by_module, native_import_lines = defaultdict(list), set[tuple[Module, int]]()
        for statement in graph.statements:
            statements_by_module[statement.module].append(statement)
            late_imports = partition.list_late_imports(statement, native=True)
            native_import_lines.update((statement.module, node.lineno) for node in late_imports)
            if statement.alias and statement in partition.needed:
                location = f"{statement.module.path}:{statement.node.lineno}:"
                self._shared_imports[location] = partition.describe_need(statement)
        for module, source in sources.items():
            self.guest_sources[module.path] = rewrite_source(source, statements_by_module[module], partition)
        loaded_modules = partition.find_loaded_modules(modules, set(), native=True)
        requirements: dict[str, str] = {}
        for module, scan in self._app.get_scans().items():
            for each in scan.imports if module.name in loaded_modules else ():
                top = each.module.partition(".")[0]
                is_external = top and top not in graph.module_names and top not in sys.stdlib_module_names
                if is_external and not each.optional and (not each.late or (module, each.line) in native_import_lines):
                    requirements.setdefault(top, f"{self._get_relative_path(module)}:{each.line}")
        self.metadata = SourceMetadata(modules, requirements)

    def _get_relative_path(self, module: Module) -> str:
        return module.path.relative_to(self._app.root).as_posix()

    def explain_error(self, error: BuildError) -> BuildError:
        """Returns `error`, and for an import that the guest cannot run, adds why it is not left to activities."""
        reason = next((text for location, text in self._shared_imports.items() if str(error).startswith(location)), "")
        return (
            BuildError(f"{str(error).rstrip('.')}. The guest needs this import because {reason}") if reason else error
        )
