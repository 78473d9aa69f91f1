"""Runs a server on podlink.mooncake, and reads the counters of its transfer engine."""

import re
import sys

from helpers import TIMEOUT, counter

import podlink

ON_PODLINK = [sys.executable, "-m", "podlink.mooncake"]


def engine_counters(server, *names):
    """Asks the engine whose address is the latest in the server's log."""
    address = re.findall(r"transfer engine listens on (\S+)", server.log.read_text())[-1]
    with podlink.Node(None) as node:
        stats = node.remote_stats(address, TIMEOUT)
    return [counter(stats, name) for name in names]
