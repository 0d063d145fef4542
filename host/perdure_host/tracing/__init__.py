"""OpenTelemetry traces. Unless the standard variables enable them, no other module of this package is imported."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .tracer import Tracer

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def create_tracer() -> Tracer | None:
    """Returns None if traces are off. The variables may be meant for another program, so an error only logs."""
    default_exporter = "otlp" if any(map(os.environ.get, _ENDPOINT_VARIABLES)) else "none"
    exporters = [name.strip() for name in (os.environ.get("OTEL_TRACES_EXPORTER") or default_exporter).split(",")]
    if "otlp" not in exporters or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        from .tracer import Tracer

        return Tracer()
    except ImportError as error:
        logging.getLogger("perdure").warning(
            'traces are off: %s; install "perdure[otel]", and for gRPC opentelemetry-exporter-otlp-proto-grpc', error
        )
    except ValueError as error:
        logging.getLogger("perdure").warning("traces are off, because an OTEL_ variable is invalid: %s", error)
    return None
