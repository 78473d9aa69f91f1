"""What vLLM's CPU runner calls in `torch.ops._C`, with the arguments of `vllm/_cpu_ops.py`.

A request has a place in this step's batch, and a row in the runner's lasting tables. `rows` maps
the first to the second, and `starts` says where each request's tokens begin in the batch.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def _requests(rows, starts):
    """Each request's place, its row, and the bounds of its tokens."""
    bounds = starts.tolist()
    return [(at, row, bounds[at], bounds[at + 1]) for at, row in enumerate(rows.tolist())]


def _pages(keys):
    """The cache as a GPU backend lays it out: [blocks, heads, tokens, key and value].

    The CPU backend hands over its two halves, which its real kernel packs in its own way.
    """
    blocks, heads, tokens, width = keys.shape
    return keys.as_strided((blocks, heads, tokens, 2 * width), (*keys.stride()[:2], 2 * width, 1))


@kernel
def init_cpu_memory_env(nodes):
    """Memory is not bound to NUMA nodes."""


@kernel
def get_scheduler_metadata(*arguments):
    return torch.empty(0)


@kernel
def gather_block_table_cpu(table, out, rows, counts, padded):
    for at, row in enumerate(rows.tolist()):
        count = int(counts[row])
        out[at, :count] = table[row, :count]
    out[len(rows) : padded] = 0


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, pad):
    slots.fill_(pad)
    for _, row, start, end in _requests(rows, starts):
        if enabled and row >= 0:
            places = positions[start:end]
            blocks = table[row][places // block_size].long()
            slots[start:end] = blocks * block_size + places % block_size


@kernel
def prepare_prefill_inputs_cpu(ids, following, rows, starts, tokens, prompt_lengths, computed):
    for _, row, start, end in _requests(rows, starts):
        done, length = int(computed[row]), int(prompt_lengths[row])
        if done < length:
            after = done + end - start
            ids[start:end] = tokens[row, done:after]
            for ahead in range(len(following)):
                following[ahead, row] = tokens[row, after + ahead] if after + ahead < length else 0


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for at, row, start, end in _requests(rows, starts):
        done = int(computed[row])
        lengths[at] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(
    ids, rows, last, starts, lengths, prompt_lengths, drafts, logit_starts, logits, new
):
    assert logits == len(rows), "speculative decoding is not supported"
    for at, row, _, end in _requests(rows, starts):
        if lengths[at] > prompt_lengths[row]:
            ids[end - 1] = last[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last, bins, sampled, counts, rejected, starts, tokens, lengths):
    for at, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[at, : int(counts[at])].tolist():
            last[row] = tokens[row, int(lengths[row])] = token
            lengths[row] += 1
            if bins is not None:
                bins[row, token] += 1
        scheduled = 0 if starts is None else int(starts[at + 1] - starts[at])
        computed[row] += scheduled - int(rejected[at])


@kernel
def gumbel_sample_cpu(logits, *arguments):
    return logits.argmax(-1)


@kernel
def cpu_attn_reshape_and_cache(key, value, keys, values, slots, *arguments):
    block_size, live = keys.shape[2], slots >= 0
    content = torch.cat([key, value], -1)[: len(slots)]
    _pages(keys)[slots[live] // block_size, :, slots[live] % block_size] = content[live]


@kernel
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, softcap, *rest
):
    assert causal and alibi is None and not softcap, "only plain causal attention is supported"
    pages, (_, heads, block_size, width) = _pages(keys), keys.shape
    for at, length, start, end in _requests(lengths[: len(starts) - 1], starts):
        if start == end:
            continue
        done = length - (end - start)
        reach = window if window > 0 else length
        first = max(0, done - reach + 1)  # blocks before the window may have been freed
        blocks = pages[table[at, : -(-length // block_size)].long()]
        context = blocks.transpose(0, 1).reshape(1, heads, -1, 2 * width)[:, :, first:length]
        distance = torch.arange(done, length)[:, None] - torch.arange(first, length)
        attended = scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None],
            context[..., :width],
            context[..., width:],
            (distance >= 0) & (distance < reach),
            scale=scale,
            enable_gqa=True,
        )
        out[start:end] = attended[0].transpose(0, 1)


@kernel
def mla_decode_kvcache(out, query, cache, scale, table, lengths):
    for at, length in enumerate(lengths.tolist()):
        context = cache[table[at, : -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]
        out[at] = (query[at] @ context.T * scale).softmax(-1) @ context[:, : out.shape[-1]]


@kernel
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, starts, pad):
    assert bias is activation is starts is None, "only a plain convolution is supported"
    inputs = torch.cat([states[slots], x.reshape(len(slots), -1, 1)], -1)
    states[slots] = inputs[..., 1:]
    return (inputs * weight).sum(-1).reshape(x.shape)
