"""How fast a GPU and its links are. The simulated GPU's clock and the cost model both read these figures."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

NODE = 8
"""GPUs in a machine."""


class Rate(NamedTuple):
    """A figure, and whether it was measured on that hardware or is assumed."""

    value: float
    measured: bool = False


class AttentionRate(NamedTuple):
    """FLOP/s with heads of up to 64 features, and with wider ones. A backward counts as 2.5 forwards."""

    narrow: Rate
    wide: Rate

    def at(self, head_size: int) -> float:
        return (self.narrow if head_size <= 64 else self.wide).value


@dataclass(frozen=True, kw_only=True)
class Rates:
    """The rates of one GPU in its machine.

    Attributes:
        matmul, matmul_fp32: sustained FLOP/s in matrix products, in 16 bits and in fp32.
        cudnn, flash, triton: 16-bit attention by cuDNN, by FlashAttention-2 and by our Triton kernel.
        memory: bytes/s to and from device memory.
        host_link: bytes/s between pinned host memory and the device, in each direction.
        disk: bytes/s between host memory and a disk, both directions together.
        host_update: parameters/s that the host's cores update with fused AdamW.
        within_node, across_nodes: bytes/s that a GPU sends inside its machine, and through its network card.
        launch: the host's seconds to start one of torch's operators.
        slow_launch: the same for a Triton kernel, an attention operator or a collective.
        kernel: the device's seconds for a kernel that does nothing.
        hop: the seconds of one hop of a collective. It has one for each doubling of its ranks.
    """

    matmul: Rate
    matmul_fp32: Rate
    cudnn: AttentionRate
    flash: AttentionRate
    triton: AttentionRate
    memory: Rate
    host_link: Rate
    disk: Rate
    host_update: Rate
    within_node: Rate
    across_nodes: Rate
    launch: Rate
    slow_launch: Rate
    kernel: Rate
    hop: Rate

    def scaled(self, *, matmul: float, memory: float, host_link: float, within_node: float) -> "Rates":
        """Assumed rates for another GPU. Its attention is taken to keep the same share of its matrix products' rate."""
        ratio = matmul / self.matmul.value
        attention: dict[str, Any] = {
            name: AttentionRate(*(Rate(rate.value * ratio) for rate in getattr(self, name)))
            for name in ("cudnn", "flash", "triton")
        }
        return dataclasses.replace(
            self,
            matmul=Rate(matmul),
            matmul_fp32=Rate(self.matmul_fp32.value * ratio),
            memory=Rate(memory),
            host_link=Rate(host_link),
            host_update=Rate(self.host_update.value),
            within_node=Rate(within_node),
            **attention,
        )


# Measured with torch 2.11 and cuDNN 9.19, on a host with 16 cores. Attention was causal, forward and backward, on 32K
# tokens with 32 query and 8 KV heads. Our Triton kernel is assumed to run as FlexAttention's Triton kernel did there.
H200 = Rates(
    matmul=Rate(679e12, measured=True),
    matmul_fp32=Rate(50e12),
    cudnn=AttentionRate(Rate(431e12, measured=True), Rate(571e12, measured=True)),
    flash=AttentionRate(Rate(288e12, measured=True), Rate(327e12, measured=True)),
    triton=AttentionRate(Rate(326e12), Rate(403e12)),
    memory=Rate(4.0e12),
    host_link=Rate(55e9, measured=True),
    disk=Rate(3e9),
    host_update=Rate(3.5e9, measured=True),
    within_node=Rate(350e9),
    across_nodes=Rate(45e9),
    launch=Rate(12e-6),
    slow_launch=Rate(48e-6),
    kernel=Rate(2e-6),
    hop=Rate(10e-6),
)
H100 = H200.scaled(matmul=679e12, memory=2.8e12, host_link=55e9, within_node=350e9)
A100 = H200.scaled(matmul=250e12, memory=1.7e12, host_link=25e9, within_node=230e9)
MI300X = H200.scaled(matmul=600e12, memory=4.0e12, host_link=55e9, within_node=300e9)

OVERLAP_BYTES = 2**23
"""From this size, a GPU's activations travel in slices, beside compute. Smaller ones would cost more in launches."""
EXPERT_SLICES = 4
"""Of the tokens that go to their experts. While one is computed, the next arrives and the last returns."""
