"""What programs import as `mooncake.engine`, under `python -m podlink.mooncake`."""

import logging

from podlink.mooncake import TransferEngine

__all__ = ["TransferEngine"]

# The program's own log will speak of Mooncake, so ours must say which engine it has.
logging.getLogger("podlink.mooncake").setLevel(logging.INFO)
