"""A mock OpenAI-compatible API, which misbehaves on demand."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def completion(text, finish_reason="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **fields}, "finish_reason": finish_reason}
    return 200, json.dumps({"id": "x", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]})


def failure(status, message="no"):
    return status, json.dumps({"error": {"message": message}})


def material(request):
    """What a judge is asked about."""
    lines = request["messages"][0]["content"].split("\n")
    return next((json.loads(line) for line in lines if line.startswith("{")), {"reply": ""})


@contextmanager
def serving(respond):
    """`respond` takes the request's body, and gives a status and a body."""
    seen = SimpleNamespace(requests=[], keys=set())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.requests.append(request)
            seen.keys.add(self.headers["Authorization"])
            status, body = respond(request)
            with suppress(OSError):  # The client may have given up.
                self.send_response(status)
                for header in {"Content-Type": "application/json", "retry-after-ms": "5"}.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield seen
        finally:
            server.shutdown()
