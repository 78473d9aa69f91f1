"""Mooncake's TransferEngine, on podlink's checked byte ranges.

`python -m podlink.mooncake COMMAND` runs a program that was written for Mooncake on this one.
"""

from podlink.mooncake._engine import TransferEngine

__all__ = ["TransferEngine"]
