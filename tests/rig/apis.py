"""A stand-in for the API of an engine that has none, and a receiver for traces."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc

from rig.processes import free_port


class _Health(BaseHTTPRequestHandler):
    def do_GET(self):
        models = {"object": "list", "data": [{"id": "tiny", "object": "model", "owned_by": "vllm"}]}
        body = json.dumps(models).encode() if self.path == "/v1/models" else b""
        self.send_response(
            self.server.status if self.path in ("/health", "/metrics", "/v1/models") else 404
        )
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def health_endpoint():
    with ThreadingHTTPServer(("127.0.0.1", free_port()), _Health) as server:
        server.status, server.address = 200, f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def otlp_receiver():
    """OTLP over gRPC, by OpenTelemetry's own service. Gives its address, and the spans."""
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

    spans = []

    class Receiver(service.TraceServiceServicer):
        def Export(self, request, context):
            scopes = (
                scope for resource in request.resource_spans for scope in resource.scope_spans
            )
            spans.extend(span for scope in scopes for span in scope.spans)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(2))
    service.add_TraceServiceServicer_to_server(Receiver(), server)
    server.add_insecure_port(address := f"127.0.0.1:{free_port()}")
    server.start()
    try:
        yield address, spans
    finally:
        server.stop(None)


def traced(spans, trace_id):
    """By name, the attributes of one trace's spans, in the order of their starts."""
    ours = sorted(
        (s for s in spans if s.trace_id.hex() == trace_id), key=lambda s: s.start_time_unix_nano
    )
    return {
        span.name: {a.key: a.value.string_value or a.value.int_value for a in span.attributes}
        for span in ours
    }


def trace_headers(trace_id):
    return {"traceparent": f"00-{trace_id}-{'1' * 16}-01"}
