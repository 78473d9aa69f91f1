"""Turns Python values into the library's batches and back, copying as little as it can."""

from podlink._batch.kind import Exact as exact

__all__ = ["exact"]
