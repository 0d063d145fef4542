"""The OpenTelemetry SDK of one host, and the propagation of a trace's context. It sets no global provider."""

import contextlib
import hashlib
import importlib
import os
from collections.abc import Iterator, Mapping

from opentelemetry import context, trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import Attributes

_PROPAGATOR = TraceContextTextMapPropagator()
_HEADER_NAMES = ("traceparent", "tracestate")
_EXPORTER_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}


def format_headers(span: trace.Span) -> dict[str, str]:
    """Returns the W3C headers that name `span` as the parent, or none if it is invalid."""
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
    return headers


def parse_context(text: str | None) -> trace.Span:
    """Returns the span in the result of `Tracer.format_current_context`. It is invalid if `text` is malformed."""
    headers = dict(zip(_HEADER_NAMES, text.split(" ", 1), strict=False)) if text else {}
    return trace.get_current_span(_PROPAGATOR.extract(headers, context.Context()))


class _DerivedIds(IdGenerator):
    def __init__(self) -> None:
        self.digest = b""

    def generate_trace_id(self) -> int:
        return int.from_bytes(self.digest[:16])

    def generate_span_id(self) -> int:
        return int.from_bytes(self.digest[16:24])


class Tracer:
    def __init__(self) -> None:
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf").strip()
        if protocol not in _EXPORTER_PACKAGES:
            raise ValueError(f"the protocol must be http/protobuf or grpc, not {protocol!r}")
        module = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{_EXPORTER_PACKAGES[protocol]}.trace_exporter"
        )
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "perdure"}))
        self._ids = _DerivedIds()
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(module.OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("perdure")

    def close(self) -> None:
        """Blocks while the remaining spans are exported."""
        self._provider.shutdown()

    def start_span(
        self,
        name: str,
        kind: trace.SpanKind,
        seed: bytes,
        start_time: int,
        parent: trace.Span,
        attributes: Attributes,
        *,
        is_linked: bool = False,
    ) -> trace.Span:
        """Starts a span whose ids derive from `seed`, so that it can be started again after a restart.

        `start_time` is in microseconds. With `is_linked`, it begins a new trace, and only links to `parent`.
        """
        self._ids.digest = hashlib.sha256(b"span " + seed).digest()
        parent_context = context.Context() if is_linked else trace.set_span_in_context(parent, context.Context())
        links = [trace.Link(parent.get_span_context())] if is_linked and parent.get_span_context().is_valid else []
        return self._tracer.start_span(name, parent_context, kind, attributes, links, start_time * 1000)

    def format_current_context(self) -> str | None:
        """Returns the current span's traceparent and, after a space, any tracestate."""
        return " ".join(format_headers(trace.get_current_span()).values()) or None

    @contextlib.contextmanager
    def use_context(self, text: str | None) -> Iterator[None]:
        """Makes the span that `text` names the parent of the invocations that the block queues."""
        token = context.attach(trace.set_span_in_context(parse_context(text)))
        try:
            yield
        finally:
            context.detach(token)

    def use_request_context(self, headers: Mapping[bytes, bytes]) -> contextlib.AbstractContextManager[None]:
        """Like `use_context` for an HTTP request, unless an application that mounts the API has started a span."""
        text = b" ".join(headers.get(name.encode(), b"") for name in _HEADER_NAMES).decode("latin-1")
        return self.use_context(self.format_current_context() or text)
