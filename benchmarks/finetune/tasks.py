"""Pretrained models, each with real data that comes with Python or with a package from PyPI."""

from __future__ import annotations

import ast
import functools
import random
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import peft
import torch
import transformers
from torch import nn

from benchmarks.race import data

# The keywords of a model's forward pass, with one row for each example.
Rows = dict[str, torch.Tensor]

_PACKAGES = "asyncio concurrent email http importlib logging multiprocessing unittest urllib xml"


class Data(NamedTuple):
    train: Rows
    held_out: Rows
    # Text like that of the pretraining, to see how much the model forgets.
    earlier: Rows | None = None


@dataclass(frozen=True)
class Task:
    name: str
    load: Callable[[], nn.Module]
    data: Callable[[], Data]
    batch: int
    steps: int = 40
    # 0 trains all weights.
    rank: int = 0
    # Where the search for AdamW's rate starts. Among rates that diverge, it finds a false best.
    first_rate: float = 2.2e-4

    def model(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        model = self.load()
        if not self.rank:
            return model
        heads = ["classifier"] if hasattr(model, "classifier") else None
        config = peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.rank,
            target_modules="all-linear",
            exclude_modules=heads,
            modules_to_save=heads,
        )
        return peft.get_peft_model(model, config)


_DECODER, _ENCODER = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
_SEQ2SEQ, _VISION = "google-t5/t5-small", "facebook/dinov2-small"


def _tokens(model: str, texts: list[str], length: int) -> Rows:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    found = tokenizer(texts, max_length=length, **options)
    return {key: found[key] for key in ("input_ids", "attention_mask")}


def _split(rows: Rows, held_out: int) -> tuple[Rows, Rows]:
    return {k: v[held_out:] for k, v in rows.items()}, {k: v[:held_out] for k, v in rows.items()}


@functools.cache
def _code() -> Data:
    """The next token of Python's standard library. The earlier text is Python's help, in prose."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(_DECODER)

    def rows(texts: list[str]) -> Rows:
        pieces = (tokenizer(text[len(text) // 2 :][:1000])["input_ids"][:64] for text in texts)
        tokens = torch.tensor([piece for piece in pieces if len(piece) == 64])
        return {"input_ids": tokens, "labels": tokens}

    # One row from each file, so that no held-out row has a neighbour among the others.
    files = [file.decode(errors="replace") for file in data.library_files()]
    random.Random(0).shuffle(files)
    prose = rows([" ".join(text.split()) for text in topics.values()])
    return Data(*_split(rows(files), 48), _split(prose, 16)[1])


def _docstrings(paths: list[Path]) -> list[tuple[str, str, Path]]:
    """The name, the docstring and the file of each function, without repeats and shuffled."""
    found = {}
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                found[" ".join(text.split())] = node.name, path
    rows = [(name, text, path) for text, (name, path) in found.items()]
    random.Random(0).shuffle(rows)
    return rows


@functools.cache
def _packages() -> Data:
    """Which of ten packages of the standard library a docstring is from."""
    root, names = Path(sysconfig.get_path("stdlib")), _PACKAGES.split()
    paths = (path for name in names for path in sorted((root / name).rglob("*.py")))
    rows = _docstrings([path for path in paths if "test" not in path.parts])
    labels = torch.tensor([names.index(path.relative_to(root).parts[0]) for *_, path in rows])
    return Data(*_split(_tokens(_ENCODER, [row[1] for row in rows], 32) | {"labels": labels}, 384))


@functools.cache
def _names() -> Data:
    """A function's name, from its docstring."""
    rows = _docstrings(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    labels = _tokens(_SEQ2SEQ, [row[0] for row in rows], 8)
    targets = labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)
    return Data(*_split(_tokens(_SEQ2SEQ, [row[1] for row in rows], 32) | {"labels": targets}, 192))


@functools.cache
def _digits() -> Data:
    train, held_out = (
        {"pixel_values": rows.inputs.expand(-1, 3, -1, -1), "labels": rows.targets}
        for rows in data.digits(56)
    )
    return Data(train, {key: value[::10] for key, value in held_out.items()})


def _loader(kind: str, name: str, **options: int) -> Callable[[], nn.Module]:
    return lambda: getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, **options)


_IN_FULL = [
    Task("decoder", _loader("CausalLM", _DECODER), _code, batch=4),
    Task("encoder", _loader("SequenceClassification", _ENCODER, num_labels=10), _packages, 16),
    Task("seq2seq", _loader("Seq2SeqLM", _SEQ2SEQ), _names, batch=8),
    Task(
        "vision",
        _loader("ImageClassification", _VISION, num_labels=10),
        _digits,
        batch=16,
        first_rate=2.2e-5,
    ),
]
TASKS = {task.name: task for task in _IN_FULL} | {
    f"{task.name}-lora": replace(task, name=f"{task.name}-lora", rank=16, first_rate=2.2e-3)
    for task in _IN_FULL
}
TASKS |= {
    name: replace(TASKS["decoder-lora"], name=name, first_rate=4.7e-3, **other)
    for name, other in (("decoder-lora-rank-4", {"rank": 4}), ("decoder-lora-short", {"steps": 20}))
}
