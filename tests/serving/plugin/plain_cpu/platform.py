"""vLLM's own CPU platform, with kernels in plain PyTorch."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from plain_cpu.kernels import KERNELS

_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


class PlainCpu(CpuPlatform):
    plain_kv_pages = True  # tells the connector that it may split a block between its tokens

    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # selects the model runner that needs no Triton

    @classmethod
    def import_kernels(cls):
        for kernel in KERNELS:
            setattr(torch.ops._C, kernel.__name__, kernel)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # The parent insists on spawning a process for each worker, to bind its threads. Without
        # that, the processes are those of a GPU instance, and start in half the time.
        start_method = os.environ.get(_START_METHOD, "spawn")
        executor = vllm_config.parallel_config.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        os.environ[_START_METHOD] = start_method
        vllm_config.parallel_config.distributed_executor_backend = executor
        vllm_config.compilation_config.custom_ops = ["none"]
