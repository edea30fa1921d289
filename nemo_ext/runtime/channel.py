"""Sends numbered messages between two processes on one machine, over a Unix socket."""

import socket
import threading
from contextlib import suppress

_LENGTH_BYTES = 8


class Channel:
    """One end of a socket connection that carries numbered, length-prefixed messages.

    Any thread may send, but only one thread may receive.
    """

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._reader = connected, connected.makefile("rb")
        self._sending = threading.Lock()

    def send(self, number: int, message: bytes) -> None:
        """Sends a message under a number that pairs a call with its reply. Blocks while the peer is not reading."""
        with self._sending:
            self._socket.sendall(number.to_bytes(_LENGTH_BYTES) + len(message).to_bytes(_LENGTH_BYTES))
            self._socket.sendall(message)

    def receive(self) -> tuple[int, bytes]:
        """Waits for the next message, and returns its number and its bytes.

        Raises EOFError or OSError once the connection has ended.
        """
        number, length = (int.from_bytes(self._read(_LENGTH_BYTES)) for _ in range(2))
        return number, self._read(length)

    def end(self) -> None:
        """Shuts the connection down, which wakes any thread that is blocked on it. The socket still needs `close`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes the socket. The receiving thread calls this once the connection has ended."""
        with self._sending:
            self._reader.close()
            self._socket.close()

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise EOFError
        return data
