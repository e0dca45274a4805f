"""The model and the text of `make demo`, as parts of a task."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from benchmarks.race.data import Data, Rows

_CONTEXT = 64


def model(width: int, depth: int) -> nn.Module:
    return _example("byte_model").ByteModel(width, depth, _CONTEXT)


def data() -> Data:
    corpus = _example("corpus")
    parts = corpus.split(corpus.read_text(), _CONTEXT)
    return Data(*(Rows(*corpus.pad(passages, _CONTEXT)) for passages in parts))


def _example(name: str) -> ModuleType:
    # Examples are scripts, so they import their siblings as top-level modules.
    if (folder := str(Path(__file__).parents[2] / "examples")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)
