"""A peer written from docs/protocol.md alone, for tests that need one that breaks the rules."""

import contextlib
import hmac
import os
import socket
import struct

from helpers import TIMEOUT

MAGIC = b"PODLINK\0\r\n\r\n"
OPEN, CALL = 1, 2


def sized(data):
    return struct.pack("<I", len(data)) + data


def record(body, version=1):
    return MAGIC + struct.pack("<I", version) + sized(bytes(4) + body)


def prefix(header_bytes=0, buffers=0, scatter_bytes=0):
    return struct.pack("<BBHIIQI", 1, 0, 0, header_bytes, buffers, scatter_bytes, 0)


def frame(header):
    return prefix(len(header)) + header + bytes(4)


def call(id, method, body=b""):
    return frame(struct.pack("<BQI", CALL, id, 0) + sized(method) + bytes(9) + body)


def connect(address):
    return socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), TIMEOUT)


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while more := connection.recv(1 << 16):
            received += more
    return received


def link(address, name=b"raw"):
    """A socket that has shaken hands, said hello and opened a session."""
    connection = connect(address)

    def exchange(body):
        connection.sendall(record(body))
        *_, size = struct.unpack("<12sII", _read(connection, 20))
        return _read(connection, size)[4:]

    identity, ids = os.urandom(16), os.urandom(16)
    ours = identity + struct.pack("<BBq", 0, 0, 10**12) + ids + b"\0\1" + sized(b"\0\0") + bytes(32)
    theirs = exchange(ours)
    exchange(hmac.digest(b"", sized(b"dialer") + sized(ours) + sized(theirs), "sha256"))
    hello = prefix(scatter_bytes=8) + bytes(4) + identity[8:] + struct.pack("<II", 0x5A5A5A5A, 0)
    connection.sendall(hello + frame(struct.pack("<BQI", OPEN, 0, 0) + sized(name)))
    return connection


def _read(connection, size):
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        assert more, "the node hung up"
        data += more
    return data
