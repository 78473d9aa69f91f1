"""Epochs and the ranks' addresses, for podlink.torch and `podlink serve`. It imports no torch."""
