"""Paged KV caches, and transfers of their blocks."""

from podlink._handle import Resource


class NodeCaches(Resource):
    """The methods of Node for KV caches."""


class PeerCaches(Resource):
    """The methods of Peer for KV caches."""
