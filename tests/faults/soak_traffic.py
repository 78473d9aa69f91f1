"""How many bytes a round may send to and from a worker on one fabric, given its faults."""

import collections
import dataclasses
import math
from pathlib import Path

from contents import payload
from relay import BUFFER_BYTES

# The frames, requests and receipts of one batch or call, and a share for TLS's records.
FRAMING, FRAMING_SHARE = 2 << 10, 0.01
# The handshakes of one connection. A round also gets this for heartbeats and statistics.
HANDSHAKES = 128 << 10
# A receipt or a cancellation may take this long to arrive, through a stall and a delay.
LAG = 0.5
# The sockets of a TCP link that carry large messages, and what the kernel may hold for each.
LANES = 2
SEND_BUFFER = int(Path("/proc/sys/net/ipv4/tcp_wmem").read_text().split()[-1])


@dataclasses.dataclass
class Parcel:
    """A batch or the data of a call, and when it was on its way."""

    nbytes: int
    start: float
    end: float
    trainers: tuple  # on whose links it may have travelled
    delivered: bool = True
    recalls: int = 0


def role(who):
    return who.partition(".")[0]


def _parcels(of, fabric, worker):
    made_at = {(made["feed"], made["who"], made["index"]): made["at"] for made in of["made"]}
    everyone = tuple({role(opened["who"]) for opened in of["opened"]})
    for got in of["got"]:
        _, got_over, mode = got["feed"].split("/")
        if (got_over, role(got["worker"])) == (fabric, worker):
            start = made_at.get((got["feed"], got["worker"], got["index"]), got["at"])
            parcel = Parcel(len(payload(got["name"])), start, got["at"], (role(got["who"]),))
            if mode == "first-come":
                parcel.trainers, parcel.recalls = everyone, 1
            yield parcel
    for call in of["call"]:
        if (call["fabric"], call["worker"]) == (fabric, worker):
            trainers, succeeded = (role(call["who"]),), call["error"] is None
            yield Parcel(call["nbytes"], call["start"], call["end"], trainers, succeeded)


def _batches_of_datasets(of, fabric, worker):
    """Any that the worker made may have crossed, though it was asked of two or was never taken."""
    took = collections.defaultdict(list)
    for entry in of["took"]:
        if entry["fabric"] == fabric:
            took[entry["name"]].append(entry["at"])
    everyone = tuple({role(began["who"]) for began in of["began"]})
    for served in of["served"]:
        if (served["fabric"], role(served["who"])) == (fabric, worker):
            name, start = served["batch"], served["at"]
            end = max((at for at in took[name] if at >= start), default=math.inf)
            yield Parcel(len(payload(name)), start, end, everyone, delivered=end < math.inf)


def _crossings(parcel, breaks):
    """Once, once more if it may be recalled, and again for each break while it was unanswered."""
    return (1 + parcel.recalls) + sum(
        parcel.start - LAG <= broke["end"] and broke["start"] <= parcel.end + LAG
        for broke in breaks
        if broke["trainer"] in parcel.trainers
    )


def _left_of(burst):
    """What the link carried until the calls timed out, and what was then past taking back."""
    carried = burst["rate"] * (burst["end"] - burst["start"] + LAG)
    return carried + LANES * (burst["each"] + SEND_BUFFER + BUFFER_BYTES)


def delivered_and_allowed(of, fabric, worker):
    """`of` has a round's entries by their kind."""
    breaks, bursts = (
        [entry for entry in of[kind] if (entry["fabric"], entry["worker"]) == (fabric, worker)]
        for kind in ("broke", "abandoned")
    )
    parcels = [*_parcels(of, fabric, worker), *_batches_of_datasets(of, fabric, worker)]
    allowed = sum((parcel.nbytes + FRAMING) * _crossings(parcel, breaks) for parcel in parcels)
    allowed += sum(map(_left_of, bursts)) + HANDSHAKES * (1 + len(breaks))
    # One recall for each batch is an average, which a large batch in a short round could upset.
    allowed += 2 * max((parcel.nbytes for parcel in parcels if parcel.recalls), default=0)
    delivered = sum(parcel.nbytes for parcel in parcels if parcel.delivered)
    return delivered, int(allowed * (1 + FRAMING_SHARE))
