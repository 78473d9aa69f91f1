"""Calls the C library: loads it, owns its handles, and waits in it without losing Ctrl-C."""
