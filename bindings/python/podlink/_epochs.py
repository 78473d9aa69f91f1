"""Epochs as a series of feeds.

Each has a name of its own. Under one name, a trainer that came back before the worker had served
it again would find the finished feed, and take that for an empty epoch.
"""

from collections.abc import Iterator

from podlink.errors import Code, Error
from podlink.feeds import Feed


def epoch_name(name: str, epoch: int) -> str:
    return f"{name}/{epoch}" if epoch else name


def serve_in_turn(feeds: Iterator[Feed], readers: int) -> None:
    """Takes each feed once the one before has been read, and returns when all have been.

    A finished feed stays until `readers` have seen its end, so a late one holds up no other.
    """
    kept: list[Feed] = []
    try:
        for feed in feeds:
            kept.append(feed)
            feed.wait()
            while len(kept) > 1 and _seen_by(kept[0], readers):
                kept.pop(0).close()
        for feed in kept:
            feed.wait(readers=readers)
    except BaseException:
        for feed in kept:
            feed.close()
        raise


def _seen_by(feed: Feed, readers: int) -> bool:
    try:
        feed.wait(0, readers=readers)
    except Error as error:
        if error.code != Code.DEADLINE_EXCEEDED:
            raise
        return False
    return True
