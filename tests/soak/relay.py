"""A TCP relay on loopback, for a link that can be cut.

It is a process of its own. As threads of the soak, each packet would wait for the interpreter's lock.
"""

import select
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

_HOST = "127.0.0.1"
_POLL_S = 0.2


class Relay:
    """Its `address` is known before `lead_to` starts it. Leaving the context ends it."""

    def __init__(self):
        self._listener = socket.create_server((_HOST, 0))
        self.address = f"{_HOST}:{self._listener.getsockname()[1]}"
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.close()
        if self._process is not None:
            with self._process:
                self._process.kill()

    def lead_to(self, port):
        handle = self._listener.fileno()
        command = [sys.executable, "-I", __file__, str(handle), str(port)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[handle], bufsize=0)

    def dropping(self):
        """Close every connection, and lose what was on its way."""
        return self._in_mode(b"drop\n")

    def stalling(self):
        """Pass nothing and say nothing. What was sent arrives afterwards, even if its sender gave up."""
        return self._in_mode(b"stall\n")

    @contextmanager
    def _in_mode(self, line):
        self._process.stdin.write(line)
        try:
            yield
        finally:
            self._process.stdin.write(b"flow\n")


def _serve(listener, port):
    """Takes its mode from standard input, and ends with it."""
    dropping, awake = threading.Event(), threading.Event()

    def accept():
        while True:
            threading.Thread(target=carry, args=[listener.accept()[0]], daemon=True).start()

    def carry(client):
        with suppress(OSError), client, socket.create_connection((_HOST, port)) as server:
            other_end = {client: server, server: client}
            for end in other_end:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not dropping.is_set():
                for end in select.select([client, server], [], [], _POLL_S)[0]:
                    data = end.recv(1 << 16)
                    awake.wait()
                    if not data or dropping.is_set():
                        return
                    other_end[end].sendall(data)

    awake.set()
    threading.Thread(target=accept, daemon=True).start()
    for line in sys.stdin:
        (dropping.set if line == "drop\n" else dropping.clear)()
        (awake.clear if line == "stall\n" else awake.set)()


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
