"""Counting the items that the loss of a transformers model is the mean over."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from gradweld.errors import RecipeError

_IGNORED = -100
_UNSHIFTED = ("prophetnet", "xlm", "xlnet")


def predicts_next_label(model: nn.Module, by_trainer: bool) -> bool:
    """Whether the model shifts its labels. `by_trainer` is the stock Trainer's answer."""
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return False
    # These pass for causal models, but expect labels that are shifted already.
    if hasattr(config, "decoder_layers") or getattr(config, "model_type", "") in _UNSHIFTED:
        return False
    # Trainer goes by "ForCausalLM" in the class's name, and so misses GPT2LMHeadModel.
    causal = set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    return by_trainer or any(kind.__name__ in causal for kind in type(model).__mro__)


def count(batch: Any, names: Sequence[str], shifted: bool) -> int | Tensor:
    """The number of class labels, or else of examples. It waits for no device."""
    if not isinstance(batch, Mapping):
        return len(batch)
    name = next((name for name in ("shift_labels", "labels", *names) if name in batch), None)
    labels = batch[name] if name else None
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        return (labels[..., 1:] if shifted and name == "labels" else labels).ne(_IGNORED).sum()
    for rows in (labels, *batch.values()):
        if isinstance(rows, list) or (isinstance(rows, Tensor) and rows.ndim):
            return len(rows)
    raise RecipeError(
        f"cannot count the items of a batch with the keys {list(batch)}. "
        "Pass Trainer(weight=lambda batch: ...)"
    )
