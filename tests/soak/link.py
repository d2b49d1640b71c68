"""The link between a trainer and its engine: a TCP relay on 127.0.0.1 that can stall or break."""

import contextlib
import socket
import threading


class Link:
    """Attributes:
    requests: How many have gone through.
    flowing: While it is clear, no byte moves.
    """

    def __init__(self, port):
        self.requests, self.flowing = 0, threading.Event()
        self._port, self._trigger, self._up = port, None, True
        self._open, self._lock = set(), threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def at(self, count, delay, strike):
        """Call `strike` when the `count`-th request from now comes, or `delay` seconds later."""
        self._trigger = self.requests + count, delay, strike

    def disarm(self):
        """No strike comes after this has returned."""
        with self._lock:
            self._trigger = None

    def cut(self):
        self._up = False
        for end in self._open.copy():
            _hang_up(end)

    def mend(self):
        self._up = True
        self.flowing.set()

    def close(self):
        self.cut()
        self.flowing.set()
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._relay, args=(near,), daemon=True).start()

    def _relay(self, near):
        with near, contextlib.suppress(OSError), socket.socket() as far:
            if not self._up:
                return
            far.connect(("127.0.0.1", self._port))
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open |= {near, far}
            back = threading.Thread(target=self._pump, args=(far, near), daemon=True)
            back.start()
            self._pump(near, far)
            back.join()
            self._open -= {near, far}

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if data.startswith((b"GET /", b"POST /")):
                    self._count()
                self.flowing.wait()
                sink.sendall(data)
        self.flowing.wait()
        _hang_up(source)
        _hang_up(sink)

    def _count(self):
        self.requests += 1
        if (trigger := self._trigger) and self.requests >= trigger[0]:
            timer = threading.Timer(trigger[1], self._strike, (trigger,))
            timer.start()
            if not trigger[1]:
                timer.join()

    def _strike(self, trigger):
        with self._lock:
            if self._trigger is trigger:
                self._trigger = None
                trigger[2]()


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
