"""Prefill and decode on different vLLM instances: see docs/vllm.md.

vLLM is imported only when PodlinkConnector is asked for, so the proxy runs without it.
"""

import os
from typing import Any

__all__ = ["PodlinkConnector"]

_KNOWN_RELEASES = ("0.35",)
_ANY_RELEASE = "PODLINK_VLLM_ANY_VERSION"


def __getattr__(name: str) -> Any:
    if name != "PodlinkConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    cure = f"pip install 'vllm=={_KNOWN_RELEASES[-1]}.*'"
    try:
        from vllm import __version__ as version
    except ImportError as error:
        raise ImportError(f"PodlinkConnector cannot import vLLM ({error}): {cure}") from error
    known = f"PodlinkConnector knows vLLM {', '.join(_KNOWN_RELEASES)}, and this is vLLM {version}"
    release = ".".join(version.split(".")[:2])
    if release not in _KNOWN_RELEASES and os.environ.get(_ANY_RELEASE) != "1":
        raise ImportError(
            f"{known}, whose caches or scheduler may differ in ways that give wrong tokens: {cure},"
            f" or set {_ANY_RELEASE}=1 and check the tokens yourself"
        )
    try:
        from podlink.vllm.connector import PodlinkConnector
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{known}, which lacks what it needs ({error}): {cure}") from error
    return PodlinkConnector
