"""Feeds: batches served by workers and read by trainers."""

from podlink._handle import Resource


class NodeFeeds(Resource):
    """The methods of Node for feeds."""
