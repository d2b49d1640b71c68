"""A proxy in front of a test server, which makes one chosen request go wrong."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from qexport.worker.vllm import LABEL_METHOD

REFUSAL = "the disk is on fire"


class Request:
    """`stage` is the route, the plugin's operation, or "pause" or "resume" by any route."""

    def __init__(self, upstream, handler):
        self._upstream, self._handler = upstream, handler
        self.body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        self.stage, self.message = handler.path.partition("?")[0].strip("/"), None
        if handler.path.startswith(("/sleep?level=0", "/wake_up?tags=scheduling")):
            self.stage = "pause" if self.stage == "sleep" else "resume"
        if self.stage == "collective_rpc":
            call = json.loads(self.body)
            if call["method"] == LABEL_METHOD:  # in place of routes that an older vLLM lacks
                self.stage = "update_weight_version" if call["args"][0] else "weight_info"
            else:
                self.message = json.loads(call["args"][0])
                self.stage = self.message["op"]

    def forward(self):
        handler = self._handler
        names = ("Content-Type", "Authorization")
        headers = {name: handler.headers[name] for name in names if name in handler.headers}
        return self._upstream.request(
            handler.command, handler.path, content=self.body, headers=headers
        )


class Proxy:
    """Attributes:
    stages: Those of all requests so far.
    """

    def __init__(self, url, host="127.0.0.1"):
        self.stages, self._fault = [], None
        self._released, self._stalled = threading.Event(), []
        limits = httpx.Limits(max_keepalive_connections=0)
        self._upstream = httpx.Client(base_url=url, timeout=120, trust_env=False, limits=limits)
        proxy = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(httpx.TransportError, OSError):
                    if (reply := proxy._handle(Request(proxy._upstream, self))) is not None:
                        self.send_response(reply.status_code)
                        self.send_header("Content-Length", len(reply.content))
                        self.end_headers()
                        self.wfile.write(reply.content)

            do_POST = do_GET

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer((host, 0), Handler)
        self.url = f"http://{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def at(self, stage, fault):
        """`stage` may be `"load 2"`. `fault(request)` gives the reply, or `None` to hang up."""
        name, _, count = stage.partition(" ")
        self.stages.clear()
        self._fault = (name, int(count or 1), fault)

    def refuse(self, request):
        return httpx.Response(500, json={"error": {"message": REFUSAL}})

    def lose_reply(self, request):
        request.forward()

    def stall(self, request):
        """Hold the request, and deliver it late: at `release`."""
        self._stalled.append(threading.current_thread())
        self._released.wait(120)
        return request.forward()

    def release(self):
        self._released.set()
        while self._stalled:
            self._stalled.pop().join()
        self._released.clear()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release()
        self._server.shutdown()
        self._server.server_close()
        self._upstream.close()

    def _handle(self, request):
        self.stages.append(request.stage)
        if self._fault and self._fault[:2] == (request.stage, self.stages.count(request.stage)):
            fault, self._fault = self._fault[2], None
            return fault(request)
        return request.forward()
