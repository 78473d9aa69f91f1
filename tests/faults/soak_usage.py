"""What a process of the soak holds while it is idle, and how much more that may become."""

import gc
import os

from processes import status_of

# How far a figure may lie above what it was before the process had any work.
LEEWAY = {
    "open splits": 0,
    "unanswered orders": 0,
    "readers of data sets": 0,
    "goroutines": 16,
    "descriptors": 8,
}
# Pools keep idle memory for some seconds, so these are only checked now and then.
MEMORY_LEEWAY = {"pooled bytes": 16 << 20, "resident bytes": 128 << 20}


def usage(nodes):
    """`nodes` has the statistics of each. Goroutines and memory are those of the whole process."""
    gc.collect()
    served = [each for stats in nodes for each in stats["datasets"]["served"]]
    memory = nodes[-1]["memory"]
    return {
        "open splits": sum(each["open_splits"] for each in served),
        "unanswered orders": sum(each["queued"] for each in served),
        "readers of data sets": sum(len(stats["datasets"]["readers"]) for stats in nodes),
        "goroutines": nodes[-1]["goroutines"],
        # Those of segments go with the pooled bytes.
        "descriptors": len(os.listdir("/proc/self/fd")) - memory["segment_descriptors"],
        "pooled bytes": memory["mapped_bytes"],
        "resident bytes": int(status_of("self")["RssAnon"].split()[0]) << 10,
    }


def growth(before, now):
    """The figures of `now` that have outgrown their leeway, with both values."""
    leeway = LEEWAY | MEMORY_LEEWAY
    return {name: (before[name], n) for name, n in now.items() if n > before[name] + leeway[name]}
