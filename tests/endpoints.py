"""A stand-in for an OpenAI-compatible server, on this machine's loopback address."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    # With the default of 5, a sixth request at once would wait a second to connect.
    request_queue_size = 64


@contextmanager
def endpoint(answer):
    """`answer(body)` gives a reply's text, a whole choice, an HTTP status, the bytes of a whole answer, or as a float
    the seconds to stay silent.

    The server has its `url`, the `requests` that it got, each a body with its `authorization`, and their `headers`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body | {"authorization": self.headers["Authorization"]})
            server.headers.append(dict(self.headers))
            given = answer(body)
            if isinstance(given, float):
                return time.sleep(given)
            if isinstance(given, str):
                given = {"message": {"role": "assistant", "content": given}, "finish_reason": "stop"}
            is_error = isinstance(given, int)
            content = (
                {"error": {"message": f"No, {self.headers['Authorization']}"}} if is_error else {"choices": [given]}
            )
            with suppress(ConnectionError):
                self.send_response(given if is_error else 200)
                self.send_header("Content-Type", "application/json")
                self.send_header("retry-after-ms", "1")
                self.send_header("Location", f"{server.url}/elsewhere")
                self.end_headers()
                self.wfile.write(given if isinstance(given, bytes) else json.dumps(content).encode())
            return None

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.headers = f"http://127.0.0.1:{server.server_port}/v1", [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
