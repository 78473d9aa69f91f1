"""vLLM's Mooncake connector asks for the current GPU. Loading this into a worker gives it one."""

import torch

torch.accelerator.current_device_index = lambda: 0


class Extension:
    """What --worker-extension-cls names."""
