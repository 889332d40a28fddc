"""A TCP relay on loopback, for a link that can be cut."""

import select
import socket
import threading
from contextlib import contextmanager, suppress

from materializer.sandbox.redis_server import HOST

_POLL_S = 0.1


class Relay:
    """Passes connections on to `target_port`, which can be set later. Leaving the context ends them."""

    def __init__(self, target_port=None):
        self.target_port = target_port
        self._listener = socket.create_server((HOST, 0))
        self.address = f"{HOST}:{self._listener.getsockname()[1]}"
        self._is_dropping = False
        self._flowing = threading.Event()
        self._flowing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._is_dropping = True
        self._flowing.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Wakes `accept`, which closing alone does not.
        self._listener.close()

    @contextmanager
    def dropping(self):
        """Close every connection, and lose what was on its way."""
        self._is_dropping = True
        try:
            yield
        finally:
            self._is_dropping = False

    @contextmanager
    def stalling(self):
        """Pass nothing and say nothing. What was sent arrives afterwards, even if its sender gave up."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client):
        with suppress(OSError), client, socket.create_connection((HOST, self.target_port)) as server:
            other_end = {client: server, server: client}
            for end in other_end:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._is_dropping:
                for end in select.select([client, server], [], [], _POLL_S)[0]:
                    data = end.recv(1 << 16)
                    self._flowing.wait()
                    if not data or self._is_dropping:
                        return
                    other_end[end].sendall(data)
