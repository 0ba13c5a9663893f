"""A stand-in for the API of an engine that has none, and a receiver for traces."""

import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from rig.processes import free_port


class _Api(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.answering.wait()
        model = {"id": self.server.model, "object": "model", "owned_by": "vllm"}
        models = {"object": "list", "data": [model]}
        if self.path == "/health" and self.server.behind_proxy:  # As llm-d's answers.
            self._answer(200)
        elif self.path in ("/health", "/ping", "/metrics", "/v1/models"):
            self._answer(self.server.status, models if self.path == "/v1/models" else None)
        else:
            self._answer(404)

    def do_POST(self):
        request = json.loads(b"".join(self._body()))
        prefills = (request.get("kv_transfer_params") or {}).get("do_remote_decode")
        params = {"do_remote_prefill": True} if prefills else None
        choices = [{"index": 0, "text": self.server.address}]
        self._answer(200, {"choices": choices, "kv_transfer_params": params})

    def _body(self):
        """SMG's plain mode sends it in chunks."""
        if length := self.headers["Content-Length"]:
            yield self.rfile.read(int(length))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:size]
        self.rfile.readline()

    def _answer(self, status, content=None):
        key, body = self.server.key, json.dumps(content).encode() if content else b""
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            status, body = 401, b""
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json" if body else "text/plain")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def health_endpoint(key="", tls=None, behind_proxy=False):
    """Its completions are its own address. `tls` is a folder with a certificate for localhost."""
    with ThreadingHTTPServer(("127.0.0.1", free_port()), _Api) as server:
        server.address = f"{'localhost' if tls else '127.0.0.1'}:{server.server_port}"
        server.status, server.key, server.behind_proxy = 200, key, behind_proxy
        server.model, server.answering = "tiny", threading.Event()
        server.answering.set()
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls / "tls.crt", tls / "tls.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()


class _VllmEngine(grpc.GenericRpcHandler):
    """As much of `vllm serve --grpc` as SMG needs to list it. Each answer has only its field 1."""

    def service(self, details):
        answers = {
            "HealthCheck": b"\x08\x01",
            "GetModelInfo": b"\x0a\x04tiny",
            "GetServerInfo": b"",
        }
        answer = answers.get(details.method.removeprefix("/vllm.grpc.engine.VllmEngine/"))
        return None if answer is None else grpc.unary_unary_rpc_method_handler(lambda *_: answer)


@contextmanager
def grpc_health_endpoint():
    """Gives its address, and the servicer that sets its status."""
    server, servicer = grpc.server(ThreadPoolExecutor(2), [_VllmEngine()]), health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    server.add_insecure_port(address := f"127.0.0.1:{free_port()}")
    server.start()
    try:
        yield address, servicer
    finally:
        server.stop(None)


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
