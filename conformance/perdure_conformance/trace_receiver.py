"""A loopback OTLP/HTTP receiver. It needs `perdure[otel]`."""

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from .server import Reply, Server


class TraceReceiver(Server):
    def __init__(self) -> None:
        super().__init__()
        self.routes["/v1/traces"] = lambda request: Reply(headers={"Content-Type": "application/x-protobuf"})

    def list_spans(self, name: str | None = None) -> list[Span]:
        return [
            span
            for request in self.seen("/v1/traces")
            for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
            if name in (None, span.name)
        ]
