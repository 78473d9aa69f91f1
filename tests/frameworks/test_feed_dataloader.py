import numpy as np
import torch

import podlink


def test_a_forking_dataloader_is_a_source():
    inputs = torch.arange(64 * 5000, dtype=torch.float32).reshape(64, 5000)
    samples = torch.utils.data.TensorDataset(inputs, torch.arange(64))
    loader = torch.utils.data.DataLoader(
        samples, batch_size=8, num_workers=2, multiprocessing_context="fork"
    )
    with podlink.Node() as worker, podlink.Node(fabric="tcp") as trainer:
        for _epoch in range(2):  # the second one forks with a link up
            feed = worker.serve("f", loader)
            batches = list(trainer.read("f", worker.address, timeout=120))
            feed.wait(120)
            np.testing.assert_array_equal(np.concatenate([x for x, _ in batches]), inputs)
            np.testing.assert_array_equal(np.concatenate([y for _, y in batches]), range(64))
        assert trainer.stats()["link_handler"]["reconnections"] == 0
