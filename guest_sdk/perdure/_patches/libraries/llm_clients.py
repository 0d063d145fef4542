"""Patches the clients of the OpenAI and Anthropic SDKs, which have the same structure."""

import functools
from typing import Any

from perdure._patches.libraries.client_fields import register_client_class


def patch_base_client(module: Any) -> None:
    """Patch `_base_client`, so that a request does not depend on what the client has done before."""
    from http.cookiejar import DefaultCookiePolicy

    class RejectingCookiePolicy(DefaultCookiePolicy):
        """The APIs need no cookies, but their CDN sets some, which would be state that a snapshot loses."""

        def set_ok(self, cookie: object, request: object) -> bool:
            return False

    def patch_constructor(client_class: Any) -> None:
        construct = client_class.__init__

        @functools.wraps(construct)
        def construct_stateless(client: Any, **options: Any) -> None:
            construct(client, **options)
            client._client.cookies.jar.set_policy(RejectingCookiePolicy())
            # An async client would otherwise suspend in its first request only, to look this up.
            client._platform = platform

        client_class.__init__ = construct_stateless

    platform = module.get_platform()
    patch_constructor(module.SyncAPIClient)
    patch_constructor(module.AsyncAPIClient)
    # This finalizer starts a task whenever the garbage collector runs it. There is no connection to close.
    module.AsyncHttpxClientWrapper.__del__ = lambda client: None


def register_openai_clients(module: Any) -> None:
    register_client_class(module.OpenAI)
    register_client_class(module.AsyncOpenAI)


def register_anthropic_clients(module: Any) -> None:
    register_client_class(module.Anthropic)
    register_client_class(module.AsyncAnthropic)
