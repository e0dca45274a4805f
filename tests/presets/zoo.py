"""The language and vision architectures of transformers and diffusers, on the meta device."""

import copy
import warnings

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

_HEAD = {"head_dim": 128}
_RESNET = {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}}
_LATENT = {"in_channels": 4, "sample_size": 32, "patch_size": 2}
# What a class needs beyond its defaults.
_SETTINGS = {
    "AyaVisionForConditionalGeneration": {"vision_config": {"model_type": "siglip_vision_model"}},
    "ChameleonForConditionalGeneration": {"vocabulary_map": {"<image>": 1}},
    "ConditionalDetrForObjectDetection": _RESNET,
    "DabDetrForObjectDetection": _RESNET,
    "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"hidden_size": 2048}},
    "DeformableDetrForObjectDetection": _RESNET,
    "DetrForObjectDetection": _RESNET,
    "Dots1ForCausalLM": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "DreamLiteTransformer2DModel": {"in_channels": 320},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "EsmForMaskedLM": {"vocab_size": 33},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [4096, 4096]},
    "HunYuanDenseV1ForCausalLM": _HEAD,
    "HunYuanMoEV1ForCausalLM": _HEAD,
    "HunYuanVLForConditionalGeneration": {"text_config": _HEAD},
    "LatteTransformer3DModel": {
        **_LATENT,
        "norm_type": "ada_norm_single",
        "caption_channels": 4096,
    },
    "Lfm2MoeForCausalLM": {"layer_types": ["conv", "full_attention"] * 16},
    "MinistralForCausalLM": _HEAD,
    "NemotronForCausalLM": {"num_key_value_heads": 8},
    "OmniGenTransformer2DModel": {"rope_scaling": {"short_factor": [1], "long_factor": [1]}},
    "ReformerModelWithLMHead": {"is_decoder": True},
    "Transformer2DModel": {"in_channels": 320},
    "TransformerTemporalModel": {"in_channels": 320},
    "TableTransformerForObjectDetection": _RESNET,
}
# These need timm or natten.
_NEED_PACKAGES = """DinatForImageClassification FastVlmForConditionalGeneration
Gemma3nForConditionalGeneration PerceptionLMForConditionalGeneration TimmBackbone
TimmWrapperForImageClassification"""
# These cannot be built from their default configuration.
_NEED_CHECKPOINTS = """CohereCompassForCausalLM CohereCompassForConditionalGeneration
DeepseekOcr2ForConditionalGeneration DiffusionGemmaForBlockDiffusion Gemma4AssistantForCausalLM
Granite4VisionForConditionalGeneration PPOCRV5ServerDetForObjectDetection
PPOCRV6MediumDetForObjectDetection Qwen4ExpForCausalLM Sapiens2ForSemanticSegmentation"""


def _names():
    # One class for each architecture: that of its first task.
    classes = {key: name for task in reversed(_TASKS) for key, name in task.items()}
    yield from (name if isinstance(name, str) else name[0] for name in classes.values())
    for name in dir(diffusers):
        if name.endswith(("Model", "UNet")) and ("UNet" in name or "Transformer" in name):
            yield name


NAMES = sorted(set(_names()).difference(_NEED_PACKAGES.split(), _NEED_CHECKPOINTS.split()))


def build(name, device="meta"):
    """At the size of its default configuration."""
    settings = copy.deepcopy(_SETTINGS.get(name, {}))
    with torch.device(device), warnings.catch_warnings(action="ignore"):
        if name in dir(diffusers):
            return getattr(diffusers, name)(**settings)
        kind = getattr(hf, name)
        return kind(kind.config_class(**settings))
