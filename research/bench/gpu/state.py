"""What the finished parts found, kept in one JSON file between calls."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from equishard.checkpoint.files import reporting, write_json
from equishard.errors import EquishardError
from equishard.research.bench.records import Row, Size

PASSED, SKIPPED, FAILED, TIMED_OUT = STATUSES = ("passed", "skipped", "failed", "timed out")


@dataclass
class Outcome:
    """How a part ended.

    Attributes:
        row: the figures of a benchmark's contender.
        tests: what the listing of the GPU tests found.
        signature: that of the part that ran.
    """

    status: str
    detail: str = ""
    row: Row | None = None
    tests: list[str] = field(default_factory=list)
    seconds: float = 0
    signature: str = ""

    @property
    def failed(self) -> bool:
        return self.status in (FAILED, TIMED_OUT)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        if data["status"] not in STATUSES:
            raise ValueError(f"unknown status {data['status']!r}")
        row = data["row"] and Row(**data["row"] | {"size": Size(**data["row"]["size"])})
        fields: dict[str, Any] = {**data, "row": row, "seconds": float(data["seconds"])}
        return cls(**fields)


@dataclass
class State:
    """The outcomes by part name. `setting` names the device and the size, which all parts of one run must share."""

    path: Path
    setting: str
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path, setting: str) -> Self:
        """The state in `path`, or an empty one if there is no such file."""
        if not path.exists():
            return cls(path, setting)
        try:
            data = json.loads(path.read_bytes())
            state = cls(path, data["setting"], {name: Outcome.from_dict(o) for name, o in data["outcomes"].items()})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise EquishardError(
                f"{path} is damaged ({type(error).__name__}: {error}). Delete it, or name another folder."
            ) from None
        if state.setting != setting:
            raise EquishardError(
                f"{path} is of {state.setting}, which cannot be compared with {setting}. Name another folder."
            )
        return state

    def save(self) -> None:
        """Replace the file in one step, so that a killed run leaves the old state or the new."""
        outcomes = {name: asdict(outcome) for name, outcome in self.outcomes.items()}
        partial = self.path.with_suffix(".partial")
        with reporting(f"write {self.path}"):
            write_json(partial, {"setting": self.setting, "outcomes": outcomes}, indent=None)
            partial.replace(self.path)
