"""Private channels between a process and its workers: a Unix socket, served by one background thread."""

import asyncio
import hmac
import os
import pickle
import secrets
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar
from weakref import WeakValueDictionary

from torch_dedup.forking import outer_locks

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_SECRET_BYTES = 32
_CLOSED = "The training process has closed its channel."
_HUNG_UP = object()
_servers: "WeakValueDictionary[str, Server]" = WeakValueDictionary()


class Address(NamedTuple):
    path: str
    # Neither end unpickles anything until the other has sent its secret. Any process could take the name of a
    # server that has died, and it would learn the client's secret, so the server has one of its own.
    client_secret: bytes
    server_secret: bytes


def _frame(message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def _take_messages(buffer: bytearray) -> list[Any]:
    messages = []
    while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
        messages.append(pickle.loads(buffer[_LENGTH.size : end]))
        del buffer[:end]
    return messages


class Client:
    """A worker's end. Its methods raise ConnectionError once the server has hung up."""

    def __init__(self, address: Address) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._buffer = bytearray()
        try:
            self._socket.connect(address.path)
            self._socket.sendall(address.client_secret)
            if not hmac.compare_digest(self._socket.recv(_SECRET_BYTES, socket.MSG_WAITALL), address.server_secret):
                raise ConnectionRefusedError("This is not the training process's socket.")
        except OSError as error:
            self.close()
            raise ConnectionError(_CLOSED) from error

    def send(self, message: Any) -> None:
        self._socket.sendall(_frame(message))

    def receive(self, wait: bool = True) -> list[Any]:
        while not (messages := _take_messages(self._buffer)):
            try:
                data = self._socket.recv(1 << 17, 0 if wait or self._buffer else socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            if not data:
                raise ConnectionError(_CLOSED)
            self._buffer += data
        return messages

    def close(self) -> None:
        self._socket.close()


class Connection:
    """The server's end. Subclasses say what messages mean."""

    def __init__(self, wire: "Wire") -> None:
        self.send, self.hang_up = wire.send, wire.hang_up

    def heard(self, message: Any) -> None:
        raise NotImplementedError

    def left(self) -> None:
        """The client has gone."""


class Wire(Protocol):
    """What the server's thread can do to one client."""

    def send(self, message: Any) -> None: ...

    def hang_up(self) -> None: ...


class DirectClient:
    """A `Client` in the server's own process. Messages pass as they are, so neither end may change one."""

    def __init__(self, address: Address) -> None:
        self._server, self._queue = _servers[address.path], _Queue()
        self._connection = self._server.call(partial(self._server.admit, self._queue))

    def send(self, message: Any) -> None:
        self._server.post(self._connection.heard, message)

    def receive(self, wait: bool = True) -> list[Any]:
        messages: list[Any] = []
        while (wait and not messages) or not self._queue.messages.empty():
            if (message := self._queue.messages.get()) is _HUNG_UP:
                self._queue.hang_up()
                if messages:
                    break
                raise ConnectionError(_CLOSED)
            messages.append(message)
        return messages

    def close(self) -> None:
        self._server.post(self._server.dismiss, self._queue)


class _Queue:
    def __init__(self) -> None:
        self.messages: SimpleQueue[Any] = SimpleQueue()

    def send(self, message: Any) -> None:
        self.messages.put(message)

    def hang_up(self) -> None:
        self.messages.put(_HUNG_UP)


class _Socket(asyncio.Protocol):
    def __init__(self, server: "Server") -> None:
        self._server = server
        self._buffer = bytearray()
        self._trusted = False

    def send(self, message: Any) -> None:
        if not self._transport.is_closing():
            self._transport.write(_frame(message))

    def hang_up(self) -> None:
        # Forked workers hold copies of this descriptor, so closing it would not be noticed.
        with suppress(OSError):
            self._transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._connection = self._server.admit(self)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        if not self._trusted:
            if len(self._buffer) < _SECRET_BYTES:
                return
            if not hmac.compare_digest(self._buffer[:_SECRET_BYTES], self._server.address.client_secret):
                self.hang_up()
                return
            self._trusted = True
            self._transport.write(self._server.address.server_secret)
            del self._buffer[:_SECRET_BYTES]
        self._server.run(self._hear_all)

    def _hear_all(self) -> None:
        for message in _take_messages(self._buffer):
            self._connection.heard(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.run(self._server.dismiss, self)


class Server:
    """Owns a thread. Whatever runs there needs no lock, and no signal handler can interrupt it."""

    def __init__(self, accept: Callable[[Wire], Connection], on_error: Callable[[Exception], None]) -> None:
        # An abstract socket has no file that a kill could leave behind.
        folder = "\0" if sys.platform == "linux" else tempfile.gettempdir() + "/"
        client_secret, server_secret = (secrets.token_bytes(_SECRET_BYTES) for _ in range(2))
        self.address = Address(f"{folder}dedup-{secrets.token_hex(8)}", client_secret, server_secret)
        self._connections: dict[Wire, Connection] = {}
        self._accept, self._on_error = accept, on_error
        _servers[self.address.path] = self
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address.path)
        self._loop = asyncio.SelectorEventLoop()
        self._closed, self._pid = False, os.getpid()
        self._working = threading.RLock()  # The thread may be importing a module, which no child should inherit.
        outer_locks.add(self._working)
        listening: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(listening,), name="dedup", daemon=True)
        self._thread.start()
        listening.get()

    def _serve(self, listening: SimpleQueue[None]) -> None:
        loop = self._loop
        server = loop.run_until_complete(
            loop.create_unix_server(lambda: _Socket(self), sock=self._listener, backlog=socket.SOMAXCONN)
        )
        listening.put(None)
        loop.run_forever()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        server.close()
        for wire in list(self._connections):
            wire.hang_up()
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        with suppress(OSError, ValueError):
            os.unlink(self.address.path)

    def admit(self, wire: Wire) -> Connection:
        connection = self._connections[wire] = self._accept(wire)
        return connection

    def dismiss(self, wire: Wire) -> None:
        self._connections.pop(wire).left()

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        with self._working:
            try:
                function(*arguments)
            except Exception as error:
                self._on_error(error)

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Run it on the server's thread, soon. Does nothing once the server is closed, or in a forked child."""
        if self._pid == os.getpid():
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self.run, function, *arguments)

    def post_later(self, seconds: float, function: Callable[[], object]) -> None:
        self._loop.call_later(seconds, self.run, function)

    def call(self, function: Callable[[], T]) -> T:
        """Run it on the server's thread, and wait. Safe in a signal handler, which a lock would not be."""
        if self._closed:
            raise RuntimeError("This dedup loader is closed, because its process is exiting.")
        if self._working._is_owned():  # type: ignore[attr-defined]
            return function()  # A signal came while this thread was forking, with the server paused.
        outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def attempt() -> None:
            try:
                outcome.put((function(), None))
            except BaseException as error:
                outcome.put((None, error))

        self.post(attempt)
        result, error = outcome.get()
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        self._closed = True
        self.post(self._loop.stop)
        self._thread.join()
        outer_locks.discard(self._working)
