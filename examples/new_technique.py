"""Write and verify an attention across ranks. docs/new-technique.md explains each step.

python examples/new_technique.py
"""

from typing import Any

from torch import Tensor

import equishard as es
from equishard.backends.torch import Extensions, attention, collectives
from equishard.research.equivalence import Decoder, Harness, verify


def gathered_attention(q: Tensor, k: Tensor, v: Tensor, mask: attention.Mask, group: Any) -> Tensor:
    width = q.shape[1]
    k, v = (collectives.all_gather(x, 1, group) for x in (k, v))
    queries, keys = range(group.rank * width, (group.rank + 1) * width), range(k.shape[1])
    out, _ = attention.block(q, k, v, mask, queries, keys)
    return out


def main() -> None:
    model, extensions = Decoder(family="mistral", window=7).build(), Extensions(attention=gathered_attention)
    with Harness() as harness:
        for mesh in (es.Mesh(data=1, sequence=3), es.Mesh(data=1, sequence=2, tensor=2)):
            report = verify(model, es.Plan(mesh=mesh, zero=3), extensions=extensions, harness=harness)
            print(report, end="\n\n")
            assert report.equal, report


if __name__ == "__main__":  # the ranks import this file
    main()
