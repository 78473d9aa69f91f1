"""Every head and token reaches its place, whatever the two instances' caches are like."""

import itertools
import random

import pytest
import torch
from connector_engines import cluster, new_prompt  # noqa: F401
from connector_layers import DENSE, RECURRENT, WINDOWED, Attention, Mamba, Ring
from helpers import counter
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform

# ruff: noqa: F811

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
MODELS = {
    "dense": DENSE,
    "windowed": WINDOWED,
    "only windows": [Attention(window=17)] * 2,
    "chunked": [Attention(chunk=32), Attention()],
    "mla": [Attention(mla=True, backend="FLASHMLA")] * 2,
    "mamba": RECURRENT,
}
each_model = pytest.mark.parametrize("layers", MODELS.values(), ids=MODELS)


@pytest.mark.parametrize("fabric", ["auto", "shm", "tcp"])
def test_a_request_moves_its_blocks_once(cluster, fabric):
    prefill, decode = cluster.pair(fabric=fabric)
    cluster.serve(prefill, decode, new_prompt(100))
    assert decode.count("received_bytes") == 3 * 7 * (4 * 16 * 8 * 4)
    assert counter(decode.nodes[0].stats(), "kv_pull_succeeded_total") == 1
    assert prefill.count("holds_released:pulled") == 1
    assert "ERROR" not in cluster.log and "WARNING" not in cluster.log


@each_model
def test_prompts_that_end_around_the_borders_of_blocks_and_windows(cluster, layers):
    prefill, decode = cluster.pair(layers)
    for length in (1, 2, 15, 16, 17, 31, 32, 33, 38, 39, 40, 41, 64, 65, 200):
        cluster.serve(prefill, decode, new_prompt(length))


@pytest.mark.parametrize("theirs", LAYOUTS)
def test_every_pair_of_layouts(cluster, theirs):
    prefill = cluster.engine(WINDOWED, layout=theirs)
    for ours in LAYOUTS:
        cluster.serve(prefill, cluster.engine(WINDOWED, layout=ours), new_prompt(70))


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "BLHNC", "BLNHC"])
def test_padded_pages(cluster, layout):
    padded = cluster.engine([Attention(spec={"page_size_padded": 2560})] * 3, layout=layout)
    dense = cluster.engine()
    cluster.serve(padded, dense, new_prompt(70))
    cluster.serve(dense, padded, new_prompt(70))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_other_dtypes(cluster, dtype):
    prefill, decode = cluster.engine(dtype=dtype), cluster.engine(dtype=dtype, width=2, block=32)
    cluster.serve(prefill, decode, new_prompt(70))


def test_a_cache_that_layers_share_moves_once(cluster):
    prefill, decode = cluster.pair(shared={"layers.3": "layers.2", "layers.4": "layers.0"})
    cluster.serve(prefill, decode, new_prompt(100))
    assert decode.count("received_bytes") == 3 * 7 * (4 * 16 * 8 * 4)


def test_blocks_that_a_window_has_left_do_not_move(cluster):
    prefill, decode = cluster.pair([Attention(window=24)])
    cluster.serve(prefill, decode, new_prompt(200))
    assert decode.count("received_bytes") == 2 * (4 * 16 * 8 * 4)
    assert decode.caches[0]["layers.0"][0].isnan().all()


@pytest.mark.parametrize(
    ("heads", "widths"),
    [(8, (1, 2, 4)), (2, (1, 2, 4, 6)), (1, (1, 2, 3)), (12, (2, 3, 4))],
    ids=str,
)
def test_unequal_widths(cluster, heads, widths):
    engines = [cluster.engine([Attention(heads)] * 2, width=width) for width in widths]
    for prefill, decode in itertools.permutations(engines, 2):
        cluster.serve(prefill, decode, new_prompt(40))
    for engine, width in zip(engines, widths, strict=True):
        assert engine.count("holds_released:pulled") == width * (len(widths) - 1)


def test_each_decode_rank_reads_one_copy_of_mla(cluster):
    wide, narrow = (cluster.engine(MODELS["mla"], width=width) for width in (4, 2))
    cluster.serve(wide, narrow, new_prompt(40))
    cluster.serve(narrow, wide, new_prompt(40))
    page = 2 * 3 * (16 * 4 * 4)
    assert (wide.count("received_bytes"), narrow.count("received_bytes")) == (4 * page, 2 * page)


@pytest.fixture(params=["SD", "DS"])
def either_conv_layout(request, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", request.param)
    get_conv_state_layout.cache_clear()
    yield
    get_conv_state_layout.cache_clear()


@pytest.mark.parametrize(
    "state",
    [Mamba(groups=4), Mamba(groups=1), Mamba("GDN_ATTN", 4), Mamba("SHORT_CONV"), Mamba("LINEAR")],
    ids=lambda state: f"{state.kind}-{state.groups}",
)
def test_states_at_unequal_widths(cluster, either_conv_layout, state):
    engines = [cluster.engine([state, Attention()], width=width) for width in (1, 2, 4)]
    for prefill, decode in itertools.permutations(engines, 2):
        cluster.serve(prefill, decode, new_prompt(40))


def test_a_ring_buffer(cluster):
    prefill, decode = (cluster.engine([Ring(), Attention()], width=width) for width in (1, 2))
    for length in (5, 70):
        cluster.serve(prefill, decode, new_prompt(length))


def test_states_without_prefix_caching(cluster):
    without, caching = cluster.engine(RECURRENT, prefix_caching=False), cluster.engine(RECURRENT)
    cluster.serve(without, caching, new_prompt(130))
    cluster.serve(caching, without, new_prompt(130))


@each_model
def test_unequal_block_sizes(cluster, layers):
    engines = [cluster.engine(layers, block=block) for block in (16, 48, 64)]
    for prefill, decode in itertools.permutations(engines, 2):
        for length in (10, 75, 211):
            cluster.serve(prefill, decode, new_prompt(length))


@pytest.mark.parametrize("layers", [DENSE, RECURRENT], ids=["dense", "mamba"])
def test_kernel_blocks_smaller_than_the_schedulers(cluster, layers):
    sizes = [(64, 16), (64, 32), (64, 64), (16, 16)]
    engines = [cluster.engine(layers, block=block, kernel_block=small) for block, small in sizes]
    for prefill, decode in itertools.permutations(engines, 2):
        cluster.serve(prefill, decode, new_prompt(150))


def test_what_a_smaller_block_leaves_unfilled_is_zeroed(cluster):
    layers = [Mamba(), Attention(window=24), Attention()]
    prefill, decode = cluster.engine(layers), cluster.engine(layers, block=64)
    assert decode.plan.needs_kv_cache_zeroing  # so the layers look for NaN
    cluster.serve(prefill, decode, new_prompt(140))


def test_packed_blocks_may_be_divided_by_heads_and_grouped_anew(cluster):
    layers = [Attention(backend="PACKING")] * 2
    prefill = cluster.engine(layers, block=32, kernel_block=16)
    cluster.serve(prefill, cluster.engine(layers, width=2, layout="BLHNC"), new_prompt(70))


def test_a_platform_may_say_that_its_blocks_are_plain(cluster, monkeypatch):
    monkeypatch.setattr(current_platform, "plain_kv_pages", True)
    layers = [Attention(backend="PACKING")]
    cluster.serve(cluster.engine(layers), cluster.engine(layers, block=32), new_prompt(70))


@each_model
@pytest.mark.parametrize("blocks", [(16, 16), (16, 32), (32, 16)], ids=str)
def test_prefix_hits(cluster, layers, blocks):
    prefill, decode = (cluster.engine(layers, block=block) for block in blocks)
    prompt = new_prompt(97)
    cluster.serve(prefill, decode, prompt)
    whole = decode.count("received_bytes")

    cluster.serve(prefill, decode, prompt)
    assert decode.count("received_bytes") == whole
    assert prefill.count("holds_released:declined") == 1

    cluster.serve(prefill, decode, prompt + new_prompt(20))
    partial = decode.count("received_bytes") - whole
    assert 0 < partial < whole or (partial and layers is MODELS["only windows"])
    assert prefill.count("holds_released:pulled") == 2


def test_a_prefix_hit_is_not_written_to(cluster):
    prefill, decode = cluster.engine(block=64), cluster.engine()
    prompt = new_prompt(60)
    cluster.decode(decode, prompt[:33], None)
    cluster.serve(prefill, decode, prompt)
    assert decode.count("received_bytes") == 3 * 2 * (4 * 16 * 8 * 4)


@pytest.mark.parametrize("seed", range(8))
def test_random_instances_under_load(cluster, seed):
    draw = random.Random(seed)
    layers = draw.choice(list(MODELS.values()))
    layouts = ["LBHNC", "LBNHC", "BLHNC", "BLNHC"] if layers is RECURRENT else LAYOUTS
    prefill, decode = (
        cluster.engine(
            layers,
            width=draw.choice([1, 2]),
            block=draw.choice([16, 32, 48]),
            layout=draw.choice(layouts),
            overlapping=draw.random() < 0.5,
            fabric=["shm", "tcp"][seed % 2],
            blocks=120,
        )
        for _ in range(2)
    )
    common = new_prompt(100)
    prompts = [common[: draw.randrange(100)] + new_prompt(draw.randrange(1, 60)) for _ in range(16)]
    waiting = {prefill.add(each, {"do_remote_decode": True}, tokens=1): each for each in prompts}
    decoding, aborted = [], set()

    def proxy():
        for name in [name for name in waiting if name in prefill.ended]:
            decoding.append(decode.add(waiting.pop(name), prefill.ended[name].kv_transfer_params))
        running = [name for name in decoding if name not in decode.ended and name not in aborted]
        if running and len(aborted) < 4 and draw.random() < 0.2:
            aborted.add(victim := draw.choice(running))
            decode.abort(victim)
        return not waiting and not running

    cluster.run(proxy)
    assert {decode.computed[name] for name in set(decoding) - aborted} == {3}
    assert "ERROR" not in cluster.log
