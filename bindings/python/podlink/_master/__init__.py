"""What masters, their clients and exposed functions share: C structs, callbacks and values."""
