"""The public `Host`: the composition root, with typed calls and an HTTP API for the application that embeds it."""

from typing import TYPE_CHECKING, Self

from ..api import host
from ..api.operations import Operations
from ..api.typed_calls import TypedCalls

if TYPE_CHECKING:
    from .asgi import AsgiApplication
    from .mounting import MountedApplication


class Host(host.Host, TypedCalls[Operations]):
    __doc__ = host.Host.__doc__

    _is_open = False
    _mounted_application: MountedApplication | None = None

    def _get_transport(self) -> tuple[Operations, None]:
        return self.admin, None

    def create_asgi_app(self) -> AsgiApplication:
        """Returns the whole HTTP API, to mount in FastAPI or Starlette. It may be called before the host is opened.

        While the host is open, the command line reaches it too. Only a request from this machine may lack a token.
        """
        from .mounting import MountedApplication

        if self._mounted_application is None:
            self._mounted_application = MountedApplication(self)
            if self._is_open:
                self._mounted_application.start()
        return self._mounted_application

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._is_open = True
        try:
            if self._mounted_application:
                self._mounted_application.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def close(self, *, commit: bool = True) -> None:
        """Stops the host immediately. If `commit` is false, uncommitted entries are lost, as in a crash."""
        self._is_open = False
        try:
            if self._mounted_application:
                await self._mounted_application.stop()
        finally:
            await super().close(commit=commit)
