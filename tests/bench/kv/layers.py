"""Jobs on a pool that is a model's cache: a tensor for the keys and for the values of each layer.

Their lists count from the start of the pool, as those of every job do.
"""

import numpy as np

from kv.ends import POOL_BYTES, Job

TENSORS = 2 * 32
TENSOR_BYTES = POOL_BYTES // TENSORS
PAGE_TOKENS = 16
HEAD_BYTES = 128 * 2  # of one token, in bfloat16


def _in_every_tensor(blocks, block_bytes):
    return np.add.outer(np.arange(TENSORS) * (TENSOR_BYTES // block_bytes), blocks).ravel()


class Pages(Job):
    """The same shuffled pages of every tensor, as a request has."""

    def pages(self):
        """The source's pages and the destination's."""
        random, pages = np.random.default_rng(self.seed), TENSOR_BYTES // self.block_bytes
        return [random.permutation(pages)[: self.count // TENSORS] for _ in range(2)]

    def lists(self):
        return tuple(_in_every_tensor(pages, self.block_bytes) for pages in self.pages())


class HalfHeads(Job):
    """One of the two heads of each token, into pages that have one. A block here is one head."""

    @property
    def head(self):
        return self.seed % 2

    def pages(self):
        random, count = np.random.default_rng(self.seed), self.count // TENSORS // PAGE_TOKENS
        narrow = TENSOR_BYTES // self.block_bytes // PAGE_TOKENS
        return [random.permutation(pages)[:count] for pages in (narrow // 2, narrow)]

    def lists(self):
        source, destination = (
            np.add.outer(pages * PAGE_TOKENS, np.arange(PAGE_TOKENS)) for pages in self.pages()
        )
        runs = (2 * source + self.head, destination)
        return tuple(_in_every_tensor(each, self.block_bytes) for each in runs)
