"""Lets vLLM's ordinary wheel, which has no CPU kernels, run on a CPU. For tests only.

vLLM finds it when the folder above is on PYTHONPATH. Sampling is always greedy.
"""


def platform_name():
    return "plain_cpu.platform.PlainCpu"
