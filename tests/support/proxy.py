"""A loopback TCP proxy that misbehaves on request."""

import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    """`on_request` and `on_reply` see each piece of data and give None, "drop", "cut" or seconds of delay."""

    def __init__(self, url):
        self._target = ("127.0.0.1", urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.on_request = self.on_reply = lambda data: None
        self.faults = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_replies(self, count):
        target = self.faults + count
        self.on_reply = lambda data: "drop" if self.faults < target else None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        _shut(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, caller):
        with caller, suppress(OSError), socket.create_connection(self._target) as server:
            replies = threading.Thread(target=self._relay, args=(server, caller, "on_reply"), daemon=True)
            replies.start()
            self._relay(caller, server, "on_request")
            replies.join()

    def _relay(self, source, target, hook):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**18):
                fault = getattr(self, hook)(data)
                if fault in ("drop", "cut"):
                    self.faults += 1
                    target.sendall(data[: len(data) // 2] if fault == "cut" else b"")
                    break
                if fault:
                    time.sleep(fault)
                target.sendall(data)
        _shut(source)
        _shut(target)


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
