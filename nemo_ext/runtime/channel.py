"""Messages between two processes of one machine, over a Unix socket."""

import socket
import threading
from contextlib import suppress

_LENGTH_BYTES = 8


class Channel:
    """One end of a connection. Any thread may send, and one thread receives."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._reader = connected, connected.makefile("rb")
        self._sending = threading.Lock()

    def send(self, number: int, message: bytes) -> None:
        """Sends a call or its reply, which have the same number. Blocks while the other end does not read."""
        with self._sending:
            self._socket.sendall(number.to_bytes(_LENGTH_BYTES) + len(message).to_bytes(_LENGTH_BYTES))
            self._socket.sendall(message)

    def receive(self) -> tuple[int, bytes]:
        """The next message with its number. Raises EOFError or OSError once the connection has ended."""
        number, length = (int.from_bytes(self._read(_LENGTH_BYTES)) for _ in range(2))
        return number, self._read(length)

    def end(self) -> None:
        """Ends the connection, which wakes the threads that wait on it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the socket. For the thread that receives, once the connection has ended."""
        with self._sending:
            self._reader.close()
            self._socket.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise EOFError
        return data
