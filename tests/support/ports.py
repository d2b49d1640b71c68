"""Ports for servers that bind some time after their port is chosen."""

import contextlib
import random
import socket

# Below the ephemeral ports, which the kernel may give to any other socket in the meantime.
PORTS = range(20000, 29000)
_RANDOM = random.SystemRandom()  # not seeded, or suites that run side by side would choose alike


def free_port():
    for port in _RANDOM.sample(PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError(f"No free port was found in {PORTS}.")
