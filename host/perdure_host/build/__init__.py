"""Builds an app's source into a component, cached by content.

Only what a cached run needs is imported here. Planning and compiling load when they are used.
"""

from perdure_host.build.components import Built, build, find_built
from perdure_host.build.errors import BuildError
from perdure_host.build.source import Source

__all__ = ["BuildError", "Built", "Source", "build", "find_built"]
