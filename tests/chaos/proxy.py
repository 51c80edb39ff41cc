"""A stretch of network between peers and a server, which can lose what is on it."""

import contextlib
import json
import selectors
import socket
import threading


def to_coordinator(bus, connection_file):
    known = {}

    def find_port():
        with contextlib.suppress(OSError, ValueError):
            known.update(json.loads((bus / "bus.json").read_text()))
        return int(known["address"].rpartition(":")[2])

    find_port()
    proxy = Proxy(find_port)
    connection_file.write_text(json.dumps(known | {"address": f"tcp://127.0.0.1:{proxy.port}"}))
    return proxy


class Proxy(contextlib.AbstractContextManager):
    def __init__(self, find_port):
        self._find_port, self._listener = find_port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._other_ends, self._mute, self._lock = {}, set(), threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self.is_up = True
        self._is_closed, self._dialled = False, set()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def swallow(self, towards_coordinator):
        """From now on, on the connections that there are."""
        with self._lock:
            self._mute = {each for each in self._other_ends if (each in self._dialled) != towards_coordinator}

    def cut(self):
        with self._lock:
            for end in list(self._other_ends):
                self._close(end)

    def __exit__(self, *_):
        self._is_closed = True
        self._thread.join()
        self.cut()
        self._listener.close()
        self._selector.close()

    def _serve(self):
        while not self._is_closed:
            for key, _ in self._selector.select(0.05):
                with self._lock:
                    if key.fileobj is self._listener:
                        self._accept()
                    elif key.fileobj in self._other_ends:
                        self._pass_on(key.fileobj)

    def _accept(self):
        near, _ = self._listener.accept()
        if not self.is_up:
            near.close()
            return
        try:
            far = socket.create_connection(("127.0.0.1", self._find_port()))
        except OSError:
            near.close()
            return
        self._dialled.add(far)
        self._other_ends |= {near: far, far: near}
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(end, selectors.EVENT_READ)

    def _pass_on(self, end):
        with contextlib.suppress(OSError):
            if data := end.recv(65536):
                if end not in self._mute:
                    self._other_ends[end].sendall(data)
                return
        self._close(end)

    def _close(self, end):
        for each in (end, self._other_ends[end]) if end in self._other_ends else ():
            del self._other_ends[each]
            self._selector.unregister(each)
            each.close()
