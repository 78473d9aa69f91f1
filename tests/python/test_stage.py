"""Small arrays that are all alike enter the library many at a time."""

import numpy as np

import podlink


def test_a_row_that_is_kept_does_not_keep_its_neighbours():
    count, kept, addresses = 20_000, [], set()
    rows = (np.full(128, n) for n in range(count))
    with podlink.FirstComeFirstServedTaskRunner(rows) as runner:
        for n in range(count):
            row = runner.get_next().element
            addresses.add(row.ctypes.data)
            if n % 100 == 0:
                kept.append(row)
    assert [row.tolist() for row in kept] == [[n] * 128 for n in range(0, count, 100)]
    assert len(addresses) < count / 2  # the memory of the others was used again
