"""A TCP relay on loopback that cuts, delays, slows, stalls or alters what passes through it."""

import collections
import contextlib
import math
import select
import socket
import threading
import time

UP, DOWN = 0, 1  # from the dialer, and to it

_CHUNK_BYTES, _CHUNKS_ON_THE_WAY = 128 << 10, 8
# The most that a flow takes from its sender ahead of time. Linux doubles SO_RCVBUF.
BUFFER_BYTES = (4 + _CHUNKS_ON_THE_WAY) * _CHUNK_BYTES


class Flow:
    """One direction of one relayed socket."""

    def __init__(self, source, sink, direction):
        self.source, self.sink, self.direction = source, sink, direction
        self.stalled_until, self.swallows, self.flips = 0.0, False, []
        self.closed = threading.Event()

    def close(self):
        self.closed.set()
        for end in (self.source, self.sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Relay:
    """Forwards `address` to `target`, which may change, or be None while nothing listens.

    Only a link whose fabric is "tcp" stays in the relay. Others just ask who is behind it.
    """

    def __init__(self, target=None):
        self.target = target
        self.carried, self.flipped_at = 0, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK_BYTES)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._flows = []
        self._flips, self._first_flips = ([], []), ([], [])
        self._latency = self._delayed_until = self._throttled_until = self._parted_until = 0.0
        self._rate, self._busy_until = math.inf, [0.0, 0.0]
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def flipped(self):
        return len(self.flipped_at)

    def flows(self):
        with self._lock:
            return list(self._flows)

    def cut(self, flows=None):
        """Breaks the sockets of some flows, or of all."""
        for flow in self.flows() if flows is None else flows:
            flow.close()

    def stall(self, seconds, flows=None):
        """Holds back some flows, or all that there are now. New connections pass."""
        for flow in self.flows() if flows is None else flows:
            flow.stalled_until = max(flow.stalled_until, time.monotonic() + seconds)

    def swallow(self, flows):
        """Drops all that comes on some flows, until one end hangs up."""
        for flow in flows:
            flow.swallows = True

    def partition(self, seconds=math.inf):
        """Holds back everything, on new connections too. 0 heals it."""
        self._parted_until = time.monotonic() + seconds

    def delay(self, latency, seconds=math.inf):
        """For a while, everything arrives this much later."""
        self._latency, self._delayed_until = latency, time.monotonic() + seconds

    def throttle(self, rate, seconds=math.inf):
        """For a while, the sockets share this many bytes a second in each direction."""
        self._rate, self._throttled_until = rate, time.monotonic() + seconds

    def flip(self, direction, offset, bit=0):
        """Changes one bit, `offset` bytes ahead in what goes in a direction."""
        with self._lock:
            self._flips[direction].append([offset, bit])

    def flip_in_next_socket(self, direction, offset, bit=0):
        """Like flip, but counts from the start of the next socket that is accepted."""
        with self._lock:
            self._first_flips[direction].append([offset, bit])

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        with near, socket.socket() as far, contextlib.suppress(OSError):
            if (target := self.target) is None:
                return
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK_BYTES)
            far.connect(("127.0.0.1", int(target.rpartition(":")[2])))
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            up, down = Flow(near, far, UP), Flow(far, near, DOWN)
            down.closed = up.closed
            with self._lock:
                self._flows += [up, down]
                (up.flips, down.flips), self._first_flips = self._first_flips, ([], [])
            back = threading.Thread(target=self._forward, args=(down,), daemon=True)
            back.start()
            self._forward(up)
            back.join()
            with self._lock:
                self._flows = [flow for flow in self._flows if flow not in (up, down)]

    def _forward(self, flow):
        on_the_way, incoming = collections.deque(), select.poll()  # chunks, and when each is due
        incoming.register(flow.source, select.POLLIN)
        with contextlib.suppress(OSError):
            while not flow.closed.is_set() and (chunk := flow.source.recv(_CHUNK_BYTES)):
                self._carry(flow, len(chunk))
                now = time.monotonic()
                on_the_way.append((now + self._latency * (now < self._delayed_until), chunk))
                while on_the_way:
                    early = on_the_way[0][0] - time.monotonic()
                    has_room = len(on_the_way) < _CHUNKS_ON_THE_WAY
                    if early > 0 and has_room and incoming.poll(early * 1e3):
                        break
                    self._deliver(flow, *on_the_way.popleft())
            while on_the_way:
                self._deliver(flow, *on_the_way.popleft())
        self._hold_back(flow)
        flow.close()

    def _carry(self, flow, size):
        """Counts a chunk, and takes as long as it would on a throttled link."""
        with self._lock:
            self.carried += size
            if (now := time.monotonic()) >= self._throttled_until:
                return
            done = max(now, self._busy_until[flow.direction]) + size / self._rate
            self._busy_until[flow.direction] = done
        time.sleep(done - now)

    def _deliver(self, flow, due, chunk):
        if (early := due - time.monotonic()) > 0:
            flow.closed.wait(early)
        self._hold_back(flow)
        if not flow.swallows:
            chunk = self._altered(flow.flips, chunk)
            flow.sink.sendall(self._altered(self._flips[flow.direction], chunk))

    def _hold_back(self, flow):
        while time.monotonic() < max(flow.stalled_until, self._parted_until):
            if flow.closed.wait(0.005):
                return

    def _altered(self, flips, chunk):
        with self._lock:
            for flip in flips:
                offset, bit = flip
                if offset < len(chunk):
                    chunk = bytearray(chunk)
                    chunk[offset] ^= 1 << bit
                    self.flipped_at.append(time.monotonic())
                flip[0] -= len(chunk)
            flips[:] = [flip for flip in flips if flip[0] >= 0]
        return chunk
