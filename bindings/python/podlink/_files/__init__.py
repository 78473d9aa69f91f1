"""Reads the .npy and .npz files that `podlink serve` and the demo take."""
