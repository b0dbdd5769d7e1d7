"""Streams a data set from the Hugging Face hub, through `datasets`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError
from equishard.research.data.cells import as_json
from equishard.research.data.files import OTHER_FORMATS, SUFFIXES, suffix
from equishard.research.data.forms import Columns, wanted
from equishard.research.data.records import Item
from equishard.research.data.splits import choose_split
from equishard.research.extras import require


def is_hub_name(name: str) -> bool:
    """Whether `name` is OWNER/NAME, and not more likely a mistyped path."""
    path = Path(name)
    local = path.parent.exists() or suffix(path) in (*SUFFIXES, *OTHER_FORMATS)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not local


@contextlib.contextmanager
def _hub_errors(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except EquishardError:
        raise
    except Exception as error:  # `datasets` raises its own errors, the hub client's, pyarrow's and the system's
        raise EquishardError(f"{problem}: {' '.join(str(error).split())[:400].rstrip('.')}. {remedy}") from error


@dataclass(frozen=True)
class HubShard:
    """One of a split's files. `rows` is a `datasets.IterableDataset`."""

    name: str
    rows: Any

    def __str__(self) -> str:
        return self.name

    def items(self, columns: Columns) -> Iterator[Item]:
        import pyarrow as pa

        with _hub_errors(f"Cannot read {self}", "Check the connection, or download the data and name its folder."):
            rows, kind = self.rows, None
            if rows.features:
                rows = rows.select_columns(wanted(list(rows.features), columns))  # so that no image is decoded
                kind = pa.struct(rows.features.arrow_schema)
            for number, row in enumerate(rows, 1):
                yield f"row {number}", as_json(row, kind, decoded=True)


def find_shards(
    name: str, subset: str | None, split: str | None, held_out: bool, revision: str | None
) -> tuple[list[HubShard], str]:
    """The shards of a split, and the commit that they belong to. Every pass reads that commit."""
    require(("datasets",), f"{name} is not a file or folder, and reading it from the hub", "data")
    import datasets
    import huggingface_hub

    remedy = "Check the name, --subset and the connection. A gated data set needs `hf auth login`."
    with _hub_errors(f"{name} is not a file or folder, and the hub did not provide it", remedy):
        commit = revision or str(huggingface_hub.dataset_info(name).sha)
        splits = datasets.load_dataset(name, subset, streaming=True, revision=commit)
        rows = splits[choose_split(name, list(map(str, splits)), split, held_out)]
        count = rows.num_shards
        return [HubShard(f"{name}, file {i + 1} of {count}", rows.shard(count, i)) for i in range(count)], commit
