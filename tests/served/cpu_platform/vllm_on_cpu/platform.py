from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # for which vLLM chooses its model runner without Triton

    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def check_and_update_config(cls, config):
        config.compilation_config.custom_ops = ["none"]
        config.parallel_config.worker_cls = "vllm_on_cpu.kernels.CPUWorker"
        super().check_and_update_config(config)
