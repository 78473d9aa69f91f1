"""Reads the request lengths of a Mooncake trace: JSON objects, one a line or in an array."""

import gzip
import json
import re
import zlib
from pathlib import Path

FIELD = "input_length"
MAX_TOKENS = 1 << 31
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]\ufeff\x1a]|(?:#|//).*)*")


class TraceError(Exception):
    """A file that is no trace. Its text says where and why."""


def _text_of(file: Path) -> str:
    try:
        data = file.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(
            f"cannot read {file}: {getattr(error, 'strerror', None) or error}"
        ) from None
    # Only numbers are used, so a stray byte in some text does no harm.
    return data.decode(json.detect_encoding(data), errors="replace")


def _tokens(request: object) -> int:
    if not isinstance(request, dict):
        raise ValueError(f"a request must be a JSON object, not {request!r:.40}")
    fields = {re.sub(r"[\W_]", "", key).lower(): value for key, value in request.items()}
    if (value := fields.get(FIELD.replace("_", ""))) is None:
        raise ValueError(f"the request has no {FIELD!r}; its fields are {list(request)!r:.200}")
    if isinstance(value, str) and re.fullmatch(r"\s*\d{1,10}\s*", value):
        value = int(value)
    if type(value) not in (int, float) or not 0 <= value < MAX_TOKENS or value % 1:
        raise ValueError(f"{FIELD} is {value!r:.40}, but must be a whole number of tokens")
    return int(value)


def request_lengths(file: Path) -> list[int]:
    text, decoder, lengths, at = _text_of(file), json.JSONDecoder(), [], 0
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    while (at := _BETWEEN_OBJECTS.match(text, at).end()) < len(text):
        try:
            request, end = decoder.raw_decode(text, at)
            lengths.append(_tokens(request))
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, getattr(error, "pos", at)) + 1
            why = (
                f"this is not JSON ({error.msg})"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            example = json.dumps({FIELD: 6758})
            raise TraceError(
                f"{file}, line {line}: {why}; a trace has lines like {example}"
            ) from None
        at = end
    if not any(lengths):
        raise TraceError(f"{file} has no request with any tokens")
    return lengths
