"""The GPUs that can be simulated."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Profile:
    """What torch would report of a GPU.

    Attributes:
        name: as `torch.cuda.get_device_name` gives it.
        capability: the compute capability. ROCm reports its architecture's digits in this form.
        memory: bytes of device memory.
        cudnn: cuDNN's version number, or None without cuDNN. torch 2.11 ships 9.19.
        rocm: the architecture's name on an AMD GPU, or None on NVIDIA's.
    """

    name: str
    capability: tuple[int, int]
    memory: int
    cudnn: int | None = 91900
    rocm: str | None = None


PROFILES = {
    "h100": Profile("Simulated H100", (9, 0), 80 * GIB),
    "a100": Profile("Simulated A100", (8, 0), 80 * GIB),
    "rocm": Profile("Simulated MI300X", (9, 4), 192 * GIB, cudnn=None, rocm="gfx942"),
}
