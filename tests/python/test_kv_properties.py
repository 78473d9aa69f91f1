"""Random layouts, slices, selections and parts give what NumPy gives, on every fabric."""

import contextlib
import itertools
import uuid
from random import Random

import numpy as np
import pytest
from helpers import hccl_standin
from kv_cases import (
    VLLM_LAYOUTS,
    WAYS,
    End,
    check,
    check_ranges,
    large_case,
    random_layout,
    small_case,
    vllm_case,
)
from processes import Process

import podlink
from podlink import Code


@pytest.fixture(scope="module", params=["inproc", "shm", "shm processes", "tcp", "hccl"])
def ends(request):
    fabric, *apart = request.param.split()
    with contextlib.ExitStack() as stack:
        options = {"fabric": "auto" if fabric == "inproc" else fabric}
        if fabric == "hccl":
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setenv("PODLINK_HCCL_LIBRARY", hccl_standin())
            patch.setenv("HCCD_STANDIN_NETWORK", uuid.uuid4().hex)
            options["hccl_protocol"] = "podlink"
        near = stack.enter_context(contextlib.closing(End(**options)))
        if apart:
            far = stack.enter_context(Process(End, **options))
        else:
            far = stack.enter_context(contextlib.closing(End(**options)))
        assert near.link(far.call("address")) == fabric
        yield near, far


@pytest.fixture
def random(request):
    """Each test has cases of its own, which are the same in each run."""
    return Random(request.node.name)


@pytest.mark.parametrize("way", WAYS)
def test_small_transfers(ends, way, random):
    for _ in range(60):
        check(*ends, way, small_case(random))


def test_transfers_of_many_steps(ends, random):
    """A step on one host is 512 KiB, and a call over a network 8 MiB."""
    for way, megabytes in *itertools.product(WAYS, [0.6, 1.1]), (random.choice(WAYS), 9):
        check(*ends, way, large_case(random, megabytes))


def test_each_of_vllms_layouts_into_each(ends, random):
    for pair in itertools.product(VLLM_LAYOUTS, repeat=2):
        check(*ends, random.choice(WAYS), vllm_case(random, *pair))


def test_half_the_heads_of_a_long_request(ends, random):
    case = vllm_case(random, "LBNHC", random.choice(VLLM_LAYOUTS), 360, 16, 128)
    check(*ends, random.choice(WAYS), case)


@pytest.mark.parametrize("way", ["pull", "push"])
def test_byte_ranges_over_several_regions(ends, way, random):
    for size in *[2, 100, 5000] * 5, 4 << 20:
        check_ranges(*ends, way, random, size)


def registers(node, tensors, refusal):
    try:
        node.register_cache(None, tensors).close()
    except podlink.Error as error:
        assert error.code == Code.INVALID_ARGUMENT and refusal in str(error), error
        return False
    return True


def test_tensors_are_refused_exactly_if_they_share_memory(node, random):
    buffer, interleaved, refused = np.zeros(1 << 16, np.uint8), 0, 0
    for _ in range(2000):
        shape = [random.randint(1, 3) for _ in range(random.randint(1, 4))]
        layout = random_layout(random, random.choice(["uint8", "uint32"]), shape)
        starts = [random.randint(0, 2 * layout.end()) for _ in range(random.randint(2, 4))]
        if random.random() < 0.5:
            starts = [index * (starts[0] // 4) for index in range(len(starts))]
        tensors = [layout.moved(start).view(buffer) for start in starts]
        pairs = list(itertools.combinations(tensors, 2))
        shared = any(np.shares_memory(*pair) for pair in pairs)
        assert registers(node, tensors, "share memory") != shared, (layout, starts)
        interleaved += not shared and any(np.may_share_memory(*pair) for pair in pairs)
        refused += shared
    assert min(interleaved, refused) > 40


def test_a_tensor_whose_items_share_memory_is_refused(node, random):
    buffer, verdicts = np.zeros(1024, np.uint8), []
    for _ in range(1000):
        shape = [random.randint(1, 3) for _ in range(3)]
        strides = [random.randint(-40, 40) for _ in shape]
        verdicts.append(
            registers(node, [np.ndarray(shape, "uint16", buffer, 512, strides)], "runs into")
        )
        starts = np.sort(np.tensordot(strides, np.indices(shape), 1), axis=None)
        assert not verdicts[-1] or (np.diff(starts) >= 2).all(), (shape, strides)
    assert 100 < sum(verdicts) < 900
