"""Lets vLLM's ordinary wheel, whose kernels are all CUDA's, serve tiny models on a CPU.

The HTTP server, the scheduler, the models, the log-probabilities and the loading of weights stay
vLLM's own. This package leans on its internals, so it fits only the version that we install.
"""

import os


def platform():
    return "vllm_on_cpu.platform.Platform" if os.environ.get("VLLM_ON_CPU") else None
