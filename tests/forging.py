"""Batches as a peer with other code, or with bad intent, might write them."""

import pytest
from ways_in import through_library

import podlink
from podlink._batch import registry
from podlink._batch.kind import Kind, only


def received(name, detail, parts):
    """What arrives when these parts carry this note."""
    forged = type("Forged", (), {})
    kind = Kind(name, only(forged), lambda value, exact: (detail, parts), None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry._users_by_class, forged, kind)
        return through_library(forged())[0]


def tampered(value, **changes):
    """What arrives when some of a value's parts are replaced."""
    kind = registry.kind_of(type(value))
    detail, parts = kind.split(value, True)
    assert changes.keys() <= parts.keys()
    return received(kind.name, detail, parts | changes)


def malformed(match=None):
    return pytest.raises(podlink.Error, match=match, check=_is_data_loss)


def _is_data_loss(error):
    return error.code == podlink.Code.DATA_LOSS
