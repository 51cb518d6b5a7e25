"""A scripted OpenAI-compatible chat server on loopback.

with ModelServer(lambda request: "Action: a0", delay=0.2) as server:
    server.script(RATE_LIMIT, "a reply in words", QUOTA)  # these come first, one a request
    ModelClient("any", base_url=server.base_url)
"""

import atexit
import json
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Response:
    """A complete HTTP response. A text body is sent as HTML, and any other as JSON."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def make_error(status, message, code=None, headers=None):
    return Response({"error": {"message": message, "type": code, "code": code}}, status, headers or {})


def make_completion(text, usage=None, finish_reason="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return Response({"object": "chat.completion", "choices": [choice], "usage": usage, **fields})


def make_embeddings(request):
    """Return each text's (length, word count) as its vector, with a usage of one token per word."""
    data = [{"index": n, "embedding": [len(text), len(text.split())]} for n, text in enumerate(request["input"])]
    return Response({"data": data, "usage": {"prompt_tokens": sum(len(text.split()) for text in request["input"])}})


RATE_LIMIT = make_error(429, "Slow down.", "rate_limit_exceeded", {"Retry-After": "0"})
QUOTA = make_error(429, "No credit is left.", "insufficient_quota")
OVERFLOW = make_error(400, "The prompt passes the maximum context length.", "context_length_exceeded")
SERVER_ERROR = make_error(500, "Something broke.", headers={"Retry-After": "0"})
CONTENT_FILTER = make_error(400, "The prompt was filtered.", "content_filter")
DROP = object()
"""Close the connection with no response."""
HANG = object()
"""Send nothing until the server stops."""
KEEP_ALIVE = object()
"""Send whitespace until the server stops."""


def get_prompt(request):
    return "\n".join(message["content"] for message in request["messages"])


def count_usage(request, text):
    """Return the server's usage, at one token per word."""
    return {"prompt_tokens": len(get_prompt(request).split()), "completion_tokens": len(text.split())}


def reply_with_first_action(request):
    """Return a well-formed ReAct reply: the first action that the prompt lists, or else an answer."""
    lines = request["messages"][-1]["content"].splitlines()
    listed = [line.removeprefix("Actions: ") for line in lines if line.startswith("Actions: ")]
    if not listed:
        return "Thought: The memory does not say.\nAnswer: I do not know."
    action = listed[-1].split(", ")[0].split(" (")[0]
    return f"Thought: Take the first.\nAction: {action}\nPrediction: s0\nConfidence: 0.5\nEvidence: 1"


@cache
def _reserve_port():
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    atexit.register(holder.close)
    return holder


def get_refusing_url():
    """Return a URL that refuses connections. This process binds its port, and never listens on it."""
    return f"http://127.0.0.1:{_reserve_port().getsockname()[1]}/v1"


class ModelServer:
    """`reply` is a text, a `Response`, DROP or HANG, or a function from the request's JSON to one of those."""

    def __init__(self, reply=reply_with_first_action, *, delay=0.0, port=0):
        self.reply = reply
        self.delay = delay
        self.requests = []
        self.headers = []
        self.paths = []
        self.connections = []
        self.peak_concurrency = 0
        self._concurrency = 0
        self._script = deque()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._http = _Server(("127.0.0.1", port), _Handler)
        self._http.owner = self
        self.port = self._http.server_port
        self.base_url = f"http://127.0.0.1:{self.port}/v1"

    def script(self, *replies):
        """Answer the next requests with these, in order."""
        self._script.extend(replies)

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Stop serving and close the open connections, as a killed process would."""
        self._stopped.set()
        self._http.shutdown()
        self._http.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _respond(self, path, headers, request):
        with self._lock:
            self.paths.append(path)
            self.headers.append(headers)
            self.requests.append(request)
            reply = self._script.popleft() if self._script else self.reply
            self._concurrency += 1
            self.peak_concurrency = max(self.peak_concurrency, self._concurrency)
        reply = reply(request) if callable(reply) else reply
        self._stopped.wait(None if reply is HANG else self.delay)
        with self._lock:
            self._concurrency -= 1
        if path.startswith("/v1/embeddings") and isinstance(reply, Response):
            return reply
        if not path.startswith("/v1/chat/completions"):
            return make_error(404, "No such path.")
        return make_completion(reply, count_usage(request, reply)) if isinstance(reply, str) else reply


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.owner.connections.append(self.connection)
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = self.server.owner._respond(self.path, self.headers, request)
        if response is DROP or response is HANG:
            self.close_connection = True
            return
        if response is KEEP_ALIVE:
            self.close_connection = True
            self.send_response(200)
            self.end_headers()
            while not self.server.owner._stopped.wait(0.02):
                self.wfile.write(b" ")
            return
        self._send(response)

    def _send(self, response):
        is_page = isinstance(response.body, str)
        data = (response.body if is_page else json.dumps(response.body)).encode()
        headers = {
            "Content-Type": "text/html" if is_page else "application/json",
            "Content-Length": len(data),
        }
        self.send_response(response.status)
        for name, value in (headers | response.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
