"""Dataclasses, mappings and users' other classes come back as they were sent."""

import collections
import dataclasses

import numpy as np
from ways_in import through_library


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    image: object
    label: object = 0


def test_a_dataclass_of_mappings():
    sent = Sample(collections.UserDict(x=np.arange(3)), collections.OrderedDict(b=1, a=2))
    [got] = through_library(sent)
    assert (type(got), type(got.image), type(got.label)) == (
        Sample,
        *map(type, (sent.image, sent.label)),
    )
    assert got.image["x"].tolist() == [0, 1, 2] and got.label == sent.label
