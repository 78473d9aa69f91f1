"""Turns Python values into the library's batches and back, copying as little as it can."""
