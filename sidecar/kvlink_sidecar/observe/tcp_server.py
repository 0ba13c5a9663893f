"""A threaded TCP server that neither uses up the process's descriptors nor spins without any."""

import socket
import time
from collections import deque
from contextlib import suppress
from socketserver import ThreadingTCPServer
from typing import Any

MAX_CONNECTIONS = 128
ACCEPT_RETRY_DELAY = 0.2


class BoundedTCPServer(ThreadingTCPServer):
    request_queue_size = MAX_CONNECTIONS

    def server_activate(self) -> None:
        self._latest: deque[socket.socket] = deque()
        super().server_activate()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            connection, caller = self.socket.accept()
        except OSError:
            # With no descriptor left the caller stays queued, so the socket stays readable.
            time.sleep(ACCEPT_RETRY_DELAY)
            raise
        self._latest.append(connection)
        if len(self._latest) > MAX_CONNECTIONS:
            # The oldest makes room, so that idle callers cannot keep a health check out.
            with suppress(OSError):  # Usually it is closed already.
                self._latest.popleft().shutdown(socket.SHUT_RDWR)
        return connection, caller
