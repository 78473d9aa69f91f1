"""Wraps an Executor in the table of callbacks that C calls PodlinkExecutor."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from podlink._ffi.native import integer, invalid, text
from podlink._master.callee import Callees, callback, reply, reply_values
from podlink._master.structs import (
    CCreateRequest,
    CDevice,
    CDevices,
    CExecutor,
    CGraphRequest,
    CNumber,
    CResetRequest,
    CStepRequest,
)
from podlink._master.values import retain
from podlink.errors import Code, Error
from podlink.executor import Device, Executor, Step


class _Adapter:
    """An Executor with the arguments of PodlinkExecutor's callbacks."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.graphs: dict[int, Any] = {}
        self.plans: dict[int, list[Any]] = {}  # by graph; 0 stands for no plan
        self.keys = itertools.count(1)

    def open(self, call: int, request: CCreateRequest) -> None:
        key = next(self.keys)
        self.graphs[key] = self.executor.open(request.graph_def.copy(), request.config.copy())
        self.plans[key] = [None]
        reply(call, ctypes.byref(CNumber(value=key)))

    def extend(self, call: int, request: CGraphRequest) -> None:
        self.executor.extend(self.graphs[request.graph], request.graph_def.copy())

    def plan(self, call: int, request: CGraphRequest) -> None:
        graph, plans, names = (
            self.graphs[request.graph],
            self.plans[request.graph],
            request.signature,
        )
        plans.append(
            self.executor.plan(
                graph, names.feeds.copy(), names.fetches.copy(), names.targets.copy()
            )
        )
        reply(call, ctypes.byref(CNumber(value=len(plans) - 1)))

    def _step(self, request: CStepRequest) -> Step:
        names = request.signature
        return Step(
            id=request.step_id,
            feeds=dict(zip(names.feeds.copy(), retain(request.values), strict=True)),
            fetches=names.fetches.copy(),
            targets=names.targets.copy(),
            options=request.options.copy(),
            partial=request.partial,
            plan=self.plans[request.graph][request.plan],
        )

    def run(self, call: int, request: CStepRequest) -> None:
        step = self._step(request)
        fetches = list(step.fetches)
        fetched = self.executor.run(self.graphs[request.graph], step)
        if fetches and not isinstance(fetched, Mapping):
            raise invalid(f"the executor returned a {type(fetched).__name__}, not a dict by name")
        if missing := [name for name in fetches if name not in fetched]:
            raise Error(Code.NOT_FOUND, f"the executor returned no value for fetch {missing[0]!r}")
        reply_values(call, [fetched[name] for name in fetches], request.for_peer, step.metadata)

    def check_part(self, call: int, request: CStepRequest) -> None:
        self.executor.check_part(self.graphs[request.graph], self._step(request))

    def end_step(self, call: int, request: CStepRequest) -> None:
        self.executor.end_step(self.graphs[request.graph], request.step_id)

    def close(self, call: int, request: CGraphRequest) -> None:
        del self.plans[request.graph]
        self.executor.close(self.graphs.pop(request.graph))

    def list_devices(self, call: int, request: CCreateRequest) -> None:
        found = self.executor.list_devices(request.device_filters.copy(), request.cluster.copy())
        devices = CDevices(
            local_devices=_describe(found.local),
            local_count=len(found.local),
            remote_devices=_describe(found.remote),
            remote_count=len(found.remote),
        )
        reply(call, ctypes.byref(devices))

    def reset(self, call: int, request: CResetRequest) -> None:
        self.executor.reset(request.containers.copy(), request.device_filters.copy())


def _describe(devices: Sequence[Device]) -> "ctypes.Array[CDevice]":
    fields = [
        CDevice(text(d.name, "name"), text(d.type, "type"), integer(d.memory_bytes, "memory"))
        for d in devices
    ]
    return (CDevice * len(fields))(*fields)


_CALLBACKS = {
    name: callback(request, getattr(_Adapter, name))
    for request, names in (
        (CCreateRequest, ("open", "list_devices")),
        (CGraphRequest, ("extend", "plan", "close")),
        (CStepRequest, ("run", "check_part", "end_step")),
        (CResetRequest, ("reset",)),
    )
    for name in names
}
# These are left out unless a subclass defines them. check_part would allow partial runs, and
# end_step would slow every step.
_OPTIONAL = ("check_part", "end_step")


def table_of(executor: Executor, callees: Callees) -> CExecutor:
    if not isinstance(executor, Executor):
        raise invalid(f"executor must be a podlink.Executor, not a {type(executor).__name__}")
    callbacks = {
        name: address
        for name, address in _CALLBACKS.items()
        if name not in _OPTIONAL or getattr(type(executor), name) is not getattr(Executor, name)
    }
    return CExecutor(callee=callees.add(_Adapter(executor)), **callbacks)
