"""Patches the Stripe SDK."""

from typing import Any

from perdure._patches.libraries.client_fields import register_client_class


def disable_telemetry(stripe: Any) -> None:
    """Turn off the header with the previous request's timing, which an instance restored from a snapshot lacks."""
    stripe.enable_telemetry = False


def register_client(module: Any) -> None:
    register_client_class(module.StripeClient)
