"""Layers with vLLM's cache specs and no arithmetic.

A forward pass writes values that identify the layer, the head, the token and all tokens before it.
First it checks every value that a real layer would read, so a wrong byte fails the test.
"""

import itertools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateShapeCalculator,
    is_conv_state_dim_first,
)
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

_PRIME = 16_777_213  # float32 has every integer below it


def histories(tokens):
    """A number for each prefix."""
    return torch.tensor(list(itertools.accumulate(tokens, lambda a, b: (a * 1009 + b) % _PRIME)))


def _values(layer, history, cells, dtype):
    return ((layer * 7_654_321 + history * 31 + cells * 104_729) % _PRIME).to(dtype)


def _share(total, rank, width):
    """A rank's heads, as vLLM's linear layers give them out."""
    if total >= width:
        return torch.arange(total).chunk(width)[rank]
    return torch.tensor([rank // (width // total)])


@dataclass
class Attention:
    heads: int = 4
    window: int = 0
    chunk: int = 0
    mla: bool = False
    backend: str = "FLASH_ATTN"
    spec: dict = field(default_factory=dict)

    def config(self, width, block, dtype, prefix_caching):
        shape = {"num_kv_heads": 1 if self.mla else max(1, self.heads // width), "head_size": 4}
        kind = MLAAttentionSpec if self.mla else AttentionSpec
        spec = kind(block_size=block, dtype=dtype, **{**shape, **self.spec})
        if self.window:
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=self.window)
        if self.chunk:
            manager = managers.ChunkedLocalAttentionManager
            return manager.layer_config(spec, attention_chunk_size=self.chunk)
        return managers.FullAttentionManager.layer_config(spec)

    def module(self):
        backend = SimpleNamespace(get_name=lambda: self.backend)
        return SimpleNamespace(get_attn_backend=lambda: backend)

    def forward(self, layer, cache, spec, table, history, start, rank, width, zeroed):
        _, _, kernel_block, content = cache.shape
        first = max(0, start - self.window + 1) if self.window else 0
        first = start - start % self.chunk if self.chunk else first
        end = len(history)
        positions = torch.arange(first, -(-end // spec.block_size) * spec.block_size)
        slots = torch.tensor(table)[positions // spec.block_size] * spec.block_size
        assert slots.all(), f"layer {layer} would use the null block"
        slots += positions % spec.block_size

        def at(some):
            return slots[some] // kernel_block, slice(None), slots[some] % kernel_block

        heads = _share(1 if self.mla else self.heads, rank, width)
        cells = heads[:, None] * content + torch.arange(content)
        right = _values(layer, history[first:, None, None], cells, cache.dtype)
        old, new = slice(start - first), slice(start - first, end - first)
        assert torch.equal(cache[at(old)], right[old]), f"layer {layer} on rank {rank} is wrong"
        cache[at(new)] = right[new]
        if zeroed:  # kernels read whole blocks, and a mask does not hide a NaN
            assert not cache[torch.unique(slots // kernel_block)].isnan().any()


class Ring(Attention):
    """Keeps a request's latest tokens in its one block."""

    def config(self, *arguments):
        return managers.CircularBufferManager.layer_config(super().config(*arguments).spec)

    def forward(self, layer, cache, spec, table, history, start, rank, width, zeroed):
        _, _, size, content = cache.shape
        cells = _share(self.heads, rank, width)[:, None] * content + torch.arange(content)
        ring, right = cache[table[0]], _values(layer, history[:, None, None], cells, cache.dtype)
        for position in range(max(0, start - size), start):
            assert torch.equal(ring[:, position % size], right[position])
        for position in range(start, len(history)):
            ring[:, position % size] = right[position]


@dataclass
class Mamba:
    kind: str = "MAMBA2"
    groups: int = 2
    heads: int = 4
    own_layer: bool = False

    def _projections(self):
        """Of the convolution: how many heads or groups each has, and their size."""
        values, other = (self.heads, 2), (self.groups, 3)
        return {"MAMBA2": [values, other, other], "GDN_ATTN": [other, other, values]}.get(
            self.kind, [values]
        )

    def config(self, width, block, dtype, prefix_caching):
        calculate = MambaStateShapeCalculator
        shapes = {
            "MAMBA2": lambda: calculate.mamba2_state_shape(
                width, self.heads * 2, self.groups, self.heads, 2, 3, 4
            ),
            "GDN_ATTN": lambda: calculate.gated_delta_net_state_shape(
                width, self.groups, self.heads, 3, 2, 4
            ),
            "SHORT_CONV": lambda: calculate.short_conv_state_shape(width, self.heads * 2, 4),
            "LINEAR": lambda: calculate.linear_attention_state_shape(self.heads, width, 2),
        }[self.kind]()
        spec = MambaSpec(
            block_size=block if prefix_caching else 512,
            shapes=shapes,
            dtypes=(torch.float32, torch.float64)[: len(shapes)],
            state_alignment=16,
            mamba_type=MambaAttentionBackendEnum[self.kind],
        )
        return managers.MambaManager.layer_config(spec, enable_prefix_caching=prefix_caching)

    def module(self):
        if not self.own_layer:
            return None
        return SimpleNamespace(**vars(Attention().module()), get_state_shape=lambda: None)

    def _cells(self, shape, rank, width):
        """A number for each element of a rank's state, which is the same at every width."""
        if len(shape) == 3:
            size = math.prod(shape[1:])
            heads = _share(self.heads, rank, width)
            return (50_000 + heads[:, None] * size + torch.arange(size)).view(shape)
        columns = torch.cat(
            [
                (
                    1000 * index + _share(count, rank, width)[:, None] * size + torch.arange(size)
                ).flatten()
                for index, (count, size) in enumerate(self._projections())
            ]
        )
        cells = columns[:, None] * 3 + torch.arange(3)
        return cells if is_conv_state_dim_first() else cells.T

    def forward(self, layer, cache, spec, table, history, start, rank, width, zeroed):
        offset = 0
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
            size = math.prod(shape) * dtype.itemsize
            states = cache[:, 0, 0, offset : offset + size].view(dtype).view(-1, *shape)
            offset += size + -size % spec.state_alignment
            cells = self._cells(shape, rank, width)
            if start:
                before = states[table[(start - 1) // spec.block_size]]
                right = _values(layer, history[start - 1], cells, dtype)
                assert torch.equal(before, right), f"layer {layer} on rank {rank} is wrong"
            block = table[(len(history) - 1) // spec.block_size]
            assert block, f"layer {layer} would use the null block"
            states[block] = _values(layer, history[-1], cells, dtype)


DENSE = [Attention()] * 3
WINDOWED = [Attention(window=24), Attention(window=24), Attention()] * 2
RECURRENT = [Mamba(), Mamba(), Attention()] * 2
