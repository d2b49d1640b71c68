"""A server on 127.0.0.1 that sends whatever bytes a test wants, at its pace."""

import contextlib
import socketserver
import threading
from http.server import BaseHTTPRequestHandler


def reply(body, status=200, headers=""):
    body = body.encode()
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


@contextlib.contextmanager
def serving(answer, port=0, tls=None):
    """`answer(request)` yields the bytes to send. The connection then stays open."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            with contextlib.suppress(OSError):
                for part in answer(self):
                    self.wfile.write(part)

        do_POST = do_GET

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads = allow_reuse_address = True
        request_queue_size = 512

    with Listener(("127.0.0.1", port), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
