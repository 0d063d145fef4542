"""The errors that a build raises."""

from typing import Any

from perdure_host.errors import PerdureError


class BuildError(PerdureError):
    """An app cannot be built. The message starts with the file and line at fault, where there is one."""

    code = "build"


class ImageTooLarge(BuildError):
    """Importing the app takes more memory than componentize-py can capture or, for an overlay, than an instance has."""


class OverlayFailed(BuildError):
    """The app in an overlay failed to import. `explain_failure` translates `report`, given the app's plan."""

    def __init__(self, report: dict[str, Any]) -> None:
        super().__init__(f"the app does not load: {report.get('kind')}: {report.get('message')}")
        self.report = report
