"""Starts, asks and stops the HTTP servers of a serving engine, whichever it is.

Engines listen on every interface and may report their use, so the tests run in a network namespace
that has only loopback: `python tests/frameworks/isolated.py -m pytest tests/serving`.
"""

import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import time

from helpers import TIMEOUT
from prometheus_client.parser import text_string_to_metric_families

START_TIMEOUT = 900  # only stops a hang: several engines may be starting on two busy cores

SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONDONTWRITEBYTECODE": "",  # compiling its modules anew is most of an engine's start
}

_ports = itertools.count(20_000, 10)


def own_port():
    """A port below those that the kernel hands out, so that it stays free during a long start."""
    return next(_ports)


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def wait_for(condition, what, timeout=TIMEOUT):
    """Like `eventually`, but slow enough to leave the cores to the servers that it asks."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.1)
    return result


class Server:
    """Runs a command that listens on 127.0.0.1:port, with its output in the file `log`.

    It returns at once, so that several servers can start together. Then call `ready`.
    """

    def __init__(self, command, port, log, environment=None, health="/health"):
        assert is_isolated(), "a server may run only in a namespace with nothing but loopback"
        self.port, self.url, self.log = port, f"http://127.0.0.1:{port}", log
        self._command, self._health = [*map(str, command)], health
        self._environment = {**os.environ, **SETTINGS, **(environment or {})}
        self.start()

    def start(self):
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ready(self):
        def answers():
            assert self.process.poll() is None, (
                f"the server has ended; see {self.log}\n{self.tail()}"
            )
            with contextlib.suppress(OSError):
                return self.request(self._health)[0] == 200

        wait_for(answers, f"the server that writes {self.log}", START_TIMEOUT)
        return self

    def kill(self):
        """Kills all its processes at once. `start` brings it back."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        wait_for(self._port_is_closed, f"port {self.port} to close")

    def stop(self):
        """Asks it to end, so that it removes its files in /dev/shm, and kills what is left."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()

    def tail(self, lines=60):
        with open(self.log, errors="replace") as log:
            return "".join(log.readlines()[-lines:])

    def send(self, path, body=None, headers=None):
        """Sends a GET, or a POST of JSON, and returns the connection. Closing it is an abort."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        headers = {"Content-Type": "application/json", **(headers or {})}
        if body is None:
            connection.request("GET", path, headers=headers)
        else:
            connection.request("POST", path, json.dumps(body), headers)
        return connection

    def request(self, path, body=None, headers=None):
        """Returns the status and the text of the answer."""
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, path, body):
        """Returns the JSON answer to a request that must succeed."""
        status, text = self.request(path, body)
        assert status == 200, text
        return json.loads(text)

    def metric(self, name, **labels):
        """The sum of the Prometheus samples that have this name and these labels."""
        status, text = self.request("/metrics")
        assert status == 200, text
        lines = "\n".join(line for line in text.splitlines() if line.startswith(name))
        return sum(
            sample.value
            for family in text_string_to_metric_families(lines)
            for sample in family.samples
            if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
        )

    def _port_is_closed(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
