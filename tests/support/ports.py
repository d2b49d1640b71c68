"""Ports for servers that bind some time after their port is chosen."""

import contextlib
import random
import socket

# Below the ephemeral ports, which the kernel may give to any other socket in the meantime.
_UNUSED = list(range(20000, 29000))
random.SystemRandom().shuffle(_UNUSED)  # not seeded, or suites side by side would choose alike


def free_port():
    while _UNUSED:
        port = _UNUSED.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("No port from 20000 to 28999 is free.")
