"""Text for the examples: reading it, holding some out, and cutting it into ragged batches."""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch

IGNORED = -100  # The target that cross_entropy leaves out.
START = ord("\n")  # Free to mark a passage's start, since no passage contains it.
MIN_BYTES = 2_000
MAX_HELD_OUT = 192  # Passages. Keeps evaluation quick however long the text is.


class TextError(ValueError):
    """A text that cannot be trained on. The message is meant for the user."""


class Batch(NamedTuple):
    """Byte values, shaped (passages, length). Padding has the target `IGNORED`."""

    inputs: torch.Tensor
    targets: torch.Tensor


def read_text(path: Path | None = None) -> str:
    """A UTF-8 file with its line ends made `\\n`, or by default Python's own help topics."""
    if path is None:
        return "\n\n".join(topics.values())
    advice = "save it as UTF-8 text"
    try:
        text = path.read_bytes().decode("utf-8")
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        place = f"byte {error.object[error.start]:#04x} on line {line}"
        raise TextError(f"{path} is not UTF-8 ({place}); {advice}") from None
    if "\0" in text:
        raise TextError(f"{path} has NUL bytes, as binary files and UTF-16 do; {advice}")
    text = re.sub(r"\r{0,2}\n|\r", "\n", text).replace("\ufeff", "")
    if not text.strip():
        raise TextError(f"{path} is empty")
    # Some editors store an accent as a separate character; the bytes to learn should not vary.
    return unicodedata.normalize("NFC", text)


def passages(text: str, context: int) -> list[bytes]:
    """The text's paragraphs, without repeats. Those over `context` bytes are cut between words."""
    piece = re.compile(rb"\S.{0,%d}(?= |$)|\S{%d}" % (context - 1, context))
    paragraphs = (" ".join(lines.split()).encode() for lines in re.split(r"\n\s*\n", text))
    return list(dict.fromkeys(found for words in paragraphs for found in piece.findall(words)))


def split(text: str, context: int) -> tuple[list[bytes], list[bytes]]:
    """Training and held-out passages. The split is fixed, so that all runs can be compared."""
    everything = passages(text, context)
    size = sum(map(len, everything))
    if size < MIN_BYTES:
        raise TextError(
            f"the text is too short: {size:,} bytes without repeats, and {MIN_BYTES:,} are needed"
        )
    random.Random(0).shuffle(everything)
    count = min(max(len(everything) // 10, 1), MAX_HELD_OUT)
    train = everything[count:]
    # A passage quoted inside a training one would reward memory, not learning.
    seen = b"\n".join(train)
    held_out = [passage for passage in everything[:count] if passage not in seen]
    if not held_out:
        raise TextError("the text is too repetitive: no part of it can be held out")
    return train, held_out


def pad(rows: Sequence[bytes], length: int | None = None) -> Batch:
    """One batch, as long as its longest passage unless a fixed `length` is given."""
    inputs = torch.full((len(rows), length or max(map(len, rows))), START)
    targets = torch.full_like(inputs, IGNORED)
    for index, row in enumerate(rows):
        values = torch.tensor(list(row))
        inputs[index, 1 : len(row)] = values[:-1]
        targets[index, : len(row)] = values
    return Batch(inputs, targets)


def batches(rows: Sequence[bytes], size: int) -> list[Batch]:
    """Batches of `size` passages. Sorting by length wastes little on padding."""
    ordered = sorted(rows, key=len)
    return [pad(ordered[start : start + size]) for start in range(0, len(ordered), size)]


def windows(
    rows: Sequence[bytes], seed: int, micro_batches: int = 3, size: int = 8
) -> Iterator[list[Batch]]:
    """Endless random windows: the micro-batches of one step, with unequal numbers of tokens."""
    generator = random.Random(seed)
    while True:
        yield batches(generator.choices(rows, k=micro_batches * size), size)
