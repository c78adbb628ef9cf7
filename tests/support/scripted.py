"""A loopback server that is not ours, and answers with whatever bytes a test gives it."""

import re
import socket
import threading
import time
from contextlib import suppress


class ScriptedServer:
    """`answer(request)` yields the packets of the reply to one request, whose head and body it gets as bytes."""

    def __init__(self, answer, tls=None):
        self._answer, self._tls = answer, tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                caller = self._listener.accept()[0]
                self.connections += 1
                threading.Thread(target=self._serve, args=(caller,), daemon=True).start()

    def _serve(self, caller):
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            caller = self._tls.wrap_socket(caller, server_side=True)
        with suppress(OSError), caller, caller.makefile("rb") as incoming:
            while request := _read_request(incoming):
                for packet in self._answer(request):
                    caller.sendall(packet)
                    time.sleep(0.002)  # So that packets usually arrive apart. No test depends on it to pass.


def _read_request(incoming):
    head = b""
    while (line := incoming.readline()).strip():
        head += line
    length = re.search(rb"(?i)content-length: (\d+)", head)
    return head + b"\r\n" + incoming.read(int(length[1])) if length else head
