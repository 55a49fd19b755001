"""The GPUs that `reflectory check` can estimate for, with their makers' peak figures."""

from dataclasses import dataclass
from typing import Literal

GpuName = Literal["h100", "h200", "a100", "l40s", "rtx4090"]


@dataclass(frozen=True)
class Gpu:
    memory: float  # bytes
    bandwidth: float  # bytes a second
    bf16_flops: float  # dense
    fp32_flops: float


GPUS: dict[GpuName, Gpu] = {
    "h100": Gpu(80e9, 3.35e12, 989e12, 67e12),  # this and the next two in their SXM form
    "h200": Gpu(141e9, 4.8e12, 989e12, 67e12),
    "a100": Gpu(80e9, 2.04e12, 312e12, 19.5e12),
    "l40s": Gpu(48e9, 0.864e12, 362e12, 91.6e12),
    "rtx4090": Gpu(24e9, 1.008e12, 165e12, 82.6e12),
}
