"""podlink links the processes of an ML job and moves tensors between them."""

from podlink._dlpack import Tensor
from podlink.errors import Code, Error
from podlink.node import Node, Peer

__version__ = "0.1.0"

__all__ = [
    "Code",
    "Error",
    "Node",
    "Peer",
    "Tensor",
]
