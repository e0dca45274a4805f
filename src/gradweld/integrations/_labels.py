"""Counting a batch's labels and rows, and knowing the losses of transformers' own models."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers.models.auto import modeling_auto

_IGNORED = -100
_UNSHIFTED = ("prophetnet", "xlm", "xlnet")
# The loss of these heads is a mean over their class labels, or without any over the rows.
_MEAN_OVER_LABELS = (
    "CAUSAL_LM",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "IMAGE_TEXT_TO_TEXT",
    "TOKEN_CLASSIFICATION",
    "SEQUENCE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "MULTIPLE_CHOICE",
    "QUESTION_ANSWERING",
)


@functools.cache
def _heads(*tasks: str) -> frozenset[str]:
    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)
    found = (each for table in tables for each in table.values())
    return frozenset(name for each in found for name in ([each] if isinstance(each, str) else each))


def _is_head(model: nn.Module, *tasks: str) -> bool:
    return any(kind.__name__ in _heads(*tasks) for kind in type(model).__mro__)


def is_from_transformers(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("transformers.")


def takes_mean_over_labels(model: nn.Module) -> bool:
    """Whether it is one of transformers' heads that are known to, with its own loss."""
    is_unchanged = is_from_transformers(type(model).forward) and "_loss_function" not in vars(model)
    return is_unchanged and _is_head(model, *_MEAN_OVER_LABELS)


def is_shifted_by_smoother(model: nn.Module) -> bool:
    return type(model).__name__ in _heads("CAUSAL_LM")


def predicts_next_label(model: nn.Module, by_trainer: bool) -> bool:
    """Whether the model shifts its labels. `by_trainer` is the stock Trainer's answer."""
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return False
    # These pass for causal models, but expect labels that are shifted already.
    if hasattr(config, "decoder_layers") or getattr(config, "model_type", "") in _UNSHIFTED:
        return False
    # Trainer goes by "ForCausalLM" in the class's name, and so misses GPT2LMHeadModel.
    return by_trainer or _is_head(model, "CAUSAL_LM")


def count(batch: Any, names: Sequence[str], shifted: bool) -> int | Tensor:
    """The number of class labels, or else of rows. It waits for no device."""
    name, labels = _labels(batch, names)
    if isinstance(labels, Tensor) and labels.ndim and not labels.is_floating_point():
        return (labels[..., 1:] if shifted and name == "labels" else labels).ne(_IGNORED).sum()
    return rows(batch, names)


def rows(batch: Any, names: Sequence[str]) -> int:
    values = batch.values() if isinstance(batch, Mapping) else [batch]
    for each in (_labels(batch, names)[1], *values):
        if isinstance(each, list | tuple) or (isinstance(each, Tensor) and each.ndim):
            return len(each)
    return 1


def has_one_for_each_row(batch: Any, names: Sequence[str]) -> bool:
    return getattr(_labels(batch, names)[1], "shape", ())[1:] in ((), (1,))


def _labels(batch: Any, names: Sequence[str]) -> tuple[str | None, Any]:
    known = ("shift_labels", "labels", *names) if isinstance(batch, Mapping) else ()
    return next(((name, batch[name]) for name in known if name in batch), (None, None))
