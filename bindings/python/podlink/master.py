"""Masters: sessions and steps, in this process or another."""

from podlink._handle import Resource


class NodeMaster(Resource):
    """The methods of Node for masters."""
