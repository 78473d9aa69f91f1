"""Dates, times and their zones."""

import datetime
import os
import re
import sys
import zoneinfo
from typing import Any

from podlink._batch.kind import Kind, Split, lacking, library, only, whole
from podlink._dlpack import type_name
from podlink._dlpack.frameworks import loaded_class

_KEY = re.compile(r"[\w+-]+(/[\w+-]+){0,3}", re.ASCII)
_MICROSECOND = datetime.timedelta(microseconds=1)


def describe_zone(zone: Any) -> Any:
    if zone is None:
        return None
    if type(zone) is datetime.timezone:
        offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
        return ["offset", offset // _MICROSECOND, *name]
    if type(zone) is zoneinfo.ZoneInfo and _KEY.fullmatch(zone.key or ""):
        return ["zoneinfo", zone.key]
    if isinstance(zone, loaded_class("pytz", "BaseTzInfo")) and zone.zone:
        return ["pytz", zone.zone]
    if type(zone) is loaded_class("dateutil.tz", "tzutc"):
        return ["tzutc"]
    if type(zone) is loaded_class("dateutil.tz", "tzoffset"):
        return ["tzoffset", zone.utcoffset(None) // _MICROSECOND, zone.tzname(None)]
    raise ValueError(
        f"its time zone, a {type_name(type(zone))}, has no name to go by; convert it to a"
        " datetime.timezone, or to a zoneinfo.ZoneInfo with a key"
    )


def rebuild_zone(description: Any) -> Any:
    match description:
        case None:
            return None
        case ["offset", int(offset), *name]:
            return datetime.timezone(offset * _MICROSECOND, *name)
        case ["zoneinfo", str(key)] if _KEY.fullmatch(key):
            return _named_zone(key)
        case ["pytz", str(key)] if _KEY.fullmatch(key):
            return library("pytz", "time zone of pytz").timezone(key)
        case ["tzutc"]:
            return library("dateutil.tz", "time zone of dateutil").tzutc()
        case ["tzoffset", int(offset), str() | None as name]:
            tz = library("dateutil.tz", "time zone of dateutil")
            return tz.tzoffset(name, offset * _MICROSECOND)
    raise ValueError(f"{description!r:.80} is not a time zone")


def _named_zone(key: str) -> zoneinfo.ZoneInfo:
    """ZoneInfo imports the tzdata package for a zone that the system lacks."""
    if "tzdata" not in sys.modules and not any(
        os.path.isfile(os.path.join(folder, key)) for folder in zoneinfo.TZPATH
    ):
        raise lacking(f"time in {key}", "this system lacks that zone; import tzdata before reading")
    return zoneinfo.ZoneInfo(key)


def _split(value: Any, exact: bool) -> Split:
    return [describe_zone(value.tzinfo), value.fold], value.isoformat()


def _join_time(detail: Any, text: Any) -> datetime.time:
    return datetime.time.fromisoformat(text).replace(tzinfo=rebuild_zone(detail[0]), fold=detail[1])


def _join_datetime(detail: Any, text: Any) -> datetime.datetime:
    written, zone = datetime.datetime.fromisoformat(text), rebuild_zone(detail[0])
    value = written.replace(tzinfo=zone, fold=detail[1])
    if value.utcoffset() == written.utcoffset():
        return value
    # pytz has an object for each of a zone's offsets, and two hosts' rules for a zone may differ.
    return written.astimezone(zone)


KINDS = [
    Kind("datetime", only(datetime.datetime), _split, _join_datetime),
    Kind("time", only(datetime.time), _split, _join_time),
    whole("date", only(datetime.date), datetime.date.isoformat, datetime.date.fromisoformat),
    whole(
        "timedelta",
        only(datetime.timedelta),
        lambda value: value // _MICROSECOND,
        lambda microseconds: microseconds * _MICROSECOND,
    ),
]
