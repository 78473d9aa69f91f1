"""Pillow's images, as pixels. No file format's decoder ever sees what a peer sent."""

import sys
from typing import Any

import numpy as np

from podlink._batch.kind import derived_from, expect, library, one_of, whole


def _raw_mode(mode: str, *, reading: bool) -> str:
    """Mode 1 gets a byte for each pixel, so that every mode has the shape of its image."""
    if mode == "1":
        return "1;8" if reading else "L"
    return mode


def _layout(mode: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    described = library("PIL.ImageMode", "PIL image").getmode(mode)
    bands = len(described.bands)
    return np.dtype("u1" if mode == "1" else described.typestr), (bands,) if bands > 1 else ()


def _split(image: Any) -> dict[str, Any]:
    image.load()  # which may change the mode, the palette and the info
    dtype, bands = _layout(image.mode)
    data = image.tobytes("raw", _raw_mode(image.mode, reading=False))
    parts = {
        "pixels": np.frombuffer(data, dtype).reshape(image.height, image.width, *bands),
        "mode": image.mode,
        "format": image.format,
        "info": image.info,
    }
    if image.mode in ("P", "PA") and image.palette:
        mode = image.im.getpalettemode()
        parts["palette"] = {"mode": mode, "colors": bytes(image.getpalette(mode))}
    return parts


def _join(parts: Any) -> Any:
    pillow = library("PIL.Image", "PIL image")
    mode, pixels = expect(parts["mode"], str), expect(parts["pixels"], np.ndarray)
    if pixels.ndim < 2 or (pixels.dtype, pixels.shape[2:]) != _layout(mode):
        raise ValueError(f"{pixels.dtype} of shape {pixels.shape} is no image of mode {mode}")
    size, data = pixels.shape[1::-1], pixels.reshape(-1).view(np.uint8)
    if not data.size and max(size) > 1 << 24:  # Pillow allocates for each row, however short
        raise ValueError(f"an empty image has the size {size}")
    image = pillow.frombytes(mode, size, data, "raw", _raw_mode(mode, reading=True))
    if palette := parts.get("palette"):
        image.putpalette(expect(palette["colors"], bytes), palette["mode"])
    image.format, image.info = parts["format"], expect(parts["info"], dict)
    return image


def _join_rational(parts: Any) -> Any:
    """Opening a JPEG or a TIFF loads the class, but a receiver may never open one."""
    numerator, denominator = parts
    if tiff := sys.modules.get("PIL.TiffImagePlugin"):
        return tiff.IFDRational(numerator, denominator)
    return numerator / denominator if denominator else float("nan")


KINDS = [
    whole("PIL.Image", derived_from("PIL.Image", "Image"), _split, _join),
    whole(
        "PIL.IFDRational",
        one_of("PIL.TiffImagePlugin", "IFDRational"),
        lambda value: (value.numerator, value.denominator),
        _join_rational,
    ),
]
