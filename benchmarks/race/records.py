"""The files that keep every setting tried for a task, with its loss."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.race.contenders import Setting
from benchmarks.race.tasks import Task

FOLDER = Path(__file__).parent / "tuned"


class Trial(NamedTuple):
    rival: str
    steps: int
    loss: float
    setting: Setting


@dataclass
class Record:
    path: Path
    size: dict[str, int]
    # For each rival, the length at which it was tuned. Trials of other lengths found that length.
    lengths: dict[str, int] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)

    def tried(self, rival: str) -> list[Trial]:
        return [t for t in self.trials if (t.rival, t.steps) == (rival, self.lengths.get(rival))]

    def best(self, rival: str) -> Trial:
        return min(self.tried(rival), key=lambda trial: trial.loss)

    def save(self) -> None:
        head = json.dumps({"size": self.size, "lengths": self.lengths})
        lines = ",\n".join(json.dumps(trial._asdict()) for trial in self.trials)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(f'{head[:-1]}, "trials": [\n{lines}\n]}}\n')


def load(task: Task, folder: Path = FOLDER) -> Record:
    """Empty if the task has not been tuned."""
    path = folder / f"{task.name}.json"
    if not path.exists():
        return Record(path, task.size)
    stored = json.loads(path.read_text())
    if stored["size"] != task.size:
        raise SystemExit(f"{path} is for the size {stored['size']}. Pass another --tuned folder")
    return Record(path, task.size, stored["lengths"], [Trial(**t) for t in stored["trials"]])
