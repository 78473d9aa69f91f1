"""Reads the .npy, .npz and .safetensors files that `podlink serve` and the demo take."""
