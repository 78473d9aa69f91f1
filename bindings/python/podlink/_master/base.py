"""The base classes of Master and Exposure."""

from podlink._ffi.handle import Resource
from podlink._master.callee import call_directly


class Serving(Resource):
    """A resource whose release calls back into Python."""

    def close(self) -> None:
        """Releases the object. Closing again does nothing."""
        call_directly(super().close)


class MasterBase(Serving):
    """What LocalMaster knows of a podlink.Master. It cannot import that class, which imports it."""
