"""Pod state, and compiling once for the whole pod."""

from podlink._handle import Resource


class NodePod(Resource):
    """The methods of Node for pods."""
