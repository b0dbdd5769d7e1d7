"""The GPUs that can be simulated."""

from dataclasses import dataclass

from equishard import rates

GIB = 2**30
HOST_MEMORY = 128 * GIB
"""What is free on the host for each GPU, if tensors have no values."""
DISK = 2**45
"""The same for the disk, for all GPUs together."""


@dataclass(frozen=True)
class Profile:
    """What torch would report of a GPU, and its speed.

    Attributes:
        name: as `torch.cuda.get_device_name` gives it.
        capability: the compute capability. ROCm reports its architecture's digits in this form.
        memory: bytes of device memory.
        rates: how fast the clock takes it to be.
        cudnn: cuDNN's version number, or None without cuDNN. torch 2.11 ships 9.19.
        rocm: the architecture's name on an AMD GPU, or None on NVIDIA's.
    """

    name: str
    capability: tuple[int, int]
    memory: int
    rates: rates.Rates
    cudnn: int | None = 91900
    rocm: str | None = None


PROFILES = {
    "h100": Profile("Simulated H100", (9, 0), 80 * GIB, rates.H100),
    "h200": Profile("Simulated H200", (9, 0), 140 * GIB, rates.H200),
    "a100": Profile("Simulated A100", (8, 0), 80 * GIB, rates.A100),
    "rocm": Profile("Simulated MI300X", (9, 4), 192 * GIB, rates.MI300X, cudnn=None, rocm="gfx942"),
}
