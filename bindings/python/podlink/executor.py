"""Executors: what runs a master's graphs."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from podlink.errors import Code, Error


class Device(NamedTuple):
    """Something that nodes can run on, named like "/job:worker/replica:0/task:1/device:CPU:0"."""

    name: str
    type: str = "CPU"
    memory_bytes: int = 0


class Devices(NamedTuple):
    """A master's own devices, and those of its workers."""

    local: Sequence[Device]
    remote: Sequence[Device] = ()


@dataclasses.dataclass(kw_only=True)
class Step:
    """A step, or a part of a partial run, as an executor sees it."""

    id: int  # the same for all parts of a partial run
    feeds: dict[str, Any]
    fetches: list[str]
    targets: list[str]  # of a partial run, they come with its last part
    options: bytes
    partial: bool
    plan: Any  # what Executor.plan returned
    metadata: bytes = b""  # set it to send something back beside the values


class Executor(abc.ABC):
    """Runs graphs that podlink does not read. Define open and run, and what else is needed.

    `graph` is whatever open returned. Methods may run on several threads at once, and can ask
    current_call() whether they are still wanted.
    """

    @abc.abstractmethod
    def open(self, graph_def: bytes, config: bytes) -> Any:
        """Takes a new session's graph."""

    @abc.abstractmethod
    def run(self, graph: Any, step: Step) -> Mapping[str, Any]:
        """Returns a value for each of step.fetches."""

    def extend(self, graph: Any, graph_def: bytes) -> None:
        """Adds nodes, or raises having changed nothing."""
        raise Error(Code.UNIMPLEMENTED, f"{type(self).__name__} cannot extend a graph")

    def plan(self, graph: Any, feeds: list[str], fetches: list[str], targets: list[str]) -> Any:
        """Runs once for each combination of names. Its steps get the result as step.plan."""
        return None

    def check_part(self, graph: Any, step: Step) -> None:
        """Refuses a part with a fetch that needs a feed not yet given; the run then stays open.

        Defining it allows partial runs.
        """
        return None

    def end_step(self, graph: Any, step_id: int) -> None:
        """Ends each step and each partial run, whatever its outcome."""
        return None

    def close(self, graph: Any) -> None:
        """Ends a graph, after its last step."""
        return None

    def list_devices(self, device_filters: list[str], cluster: bytes) -> Devices:
        """May skip workers that no filter allows. The master applies the filters itself."""
        return Devices([Device("/job:localhost/replica:0/task:0/device:CPU:0")])

    def reset(self, containers: list[str], device_filters: list[str]) -> None:
        """Clears containers, or the default one if none is named, once all sessions are closed."""
        return None
