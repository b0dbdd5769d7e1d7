"""A digest of data or weight files that takes bounded time."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from equishard.checkpoint.files import reporting

MAX_BYTES = 2**28
"""Of larger files, about this many bytes are read, in evenly spaced blocks."""
_BLOCK = 2**16


def digest_files(files: Sequence[Path]) -> dict[str, Any]:
    """The files' number and size, and `sha256` of their joined bytes or `sampled_sha256`. Their names do not count."""
    with reporting(f"read {files[0].parent if files else ''}"):
        sizes = [file.stat().st_size for file in files]
    stride, digest = _BLOCK * max(-(-sum(sizes) // MAX_BYTES), 1), hashlib.sha256()
    for file, size in zip(files, sizes, strict=True):
        with reporting(f"read {file}"), file.open("rb") as stream:
            for start in range(0, size, stride):
                stream.seek(start)
                digest.update(stream.read(_BLOCK))
    kind = "sha256" if stride == _BLOCK else "sampled_sha256"
    return {"files": len(files), "bytes": sum(sizes), kind: digest.hexdigest()}
