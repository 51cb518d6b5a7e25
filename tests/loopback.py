import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


@contextmanager
def serve_handler(handler):
    """Run a request handler on loopback, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
