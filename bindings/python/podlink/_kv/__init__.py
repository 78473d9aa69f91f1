"""Checks the arguments of KV transfers, and keeps a caller's tensors in place in a cache."""
