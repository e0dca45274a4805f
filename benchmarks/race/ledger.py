"""The results of finished runs. They do not depend on the machine's load, so each is made once."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def recorded(
    path: Path, key: Mapping[str, Any], make: Callable[[], Mapping[str, Any]]
) -> Mapping[str, Any]:
    """The file's line that has this key. If there is none, it is made and appended."""
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
        if key.items() <= line.items():
            return line
    line = {**key, **make()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(line), file=file)
    return line


def digest(settings: object) -> str:
    """For a key, so that a run is made again once its recipe has changed."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
