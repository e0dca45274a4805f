"""The language and vision architectures of transformers and diffusers, on the meta device."""

import warnings
from functools import partial

import diffusers
import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

_TASKS = [
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES,
    auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES,
]


def _of_transformers(name):
    kind = getattr(hf, name)
    return kind(kind.config_class())


def _of_diffusers(name):
    return getattr(diffusers, name)()


def _makers():
    # One class for each architecture: that of its first task.
    names = {key: name for task in reversed(_TASKS) for key, name in task.items()}
    for name in names.values():
        name = name if isinstance(name, str) else name[0]
        yield name, partial(_of_transformers, name)
    for name in dir(diffusers.models):
        if name.endswith(("Model", "UNet")) and ("UNet" in name or "Transformer" in name):
            yield name, partial(_of_diffusers, name)


MAKERS = dict(sorted(_makers(), key=lambda pair: pair[0]))


def build(name):
    """With its default configuration, or None if the library cannot build it from that."""
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        try:
            return MAKERS[name]()
        except Exception:
            return None
