"""Whole libraries of models. What is expected comes from their names and types, not the sorter."""

import re

import pytest
from torch import nn

import gradweld as gw
from tests.presets import zoo
from tests.presets.reading import found_roles

# One of each kind, for `make test`.
SAMPLE = """ConvNextForImageClassification DiTTransformer2DModel JambaForCausalLM
LlavaForConditionalGeneration Mamba2ForCausalLM MixtralForCausalLM MobileNetV2ForImageClassification
NemotronHForCausalLM ResNetForImageClassification SwinForImageClassification UNet2DModel""".split()  # noqa: SIM905
NEVER = re.compile(
    r".*\.A_log|(.*\.(router(\.layer|\.classifier)?|mlp\.gate|\w*moe\.gate)"
    r"|lm_head|classifier|conv_in|conv_out|proj_out)\.weight"
)


def never_hidden(model):
    """By name: embeddings, heads, routers, rates of decay, and depthwise or image kernels."""
    modules = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    for module in (m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d)):
        modules += [module] * (module.groups == module.in_channels or module.in_channels == 3)
    for method in "get_input_embeddings", "get_output_embeddings":
        try:
            modules.append(getattr(model, method)())
        except (AttributeError, NotImplementedError):
            continue
    tensors = {id(getattr(module, "weight", None)) for module in modules}
    named = model.named_parameters()
    return {n for n, p in named if id(p) in tensors or NEVER.fullmatch(n)}


def inner_matrices(model):
    """The sizes of the large weights of layers and experts that stand in a list, by name."""
    for name, tensor in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_layer = isinstance(owner, nn.Linear | nn.modules.conv._ConvNd) or hasattr(owner, "nf")
        is_expert = "expert" in name and "bias" not in name
        sides = tensor.shape[-2:] if is_expert else tensor.shape[:2]
        if (is_layer or is_expert) and re.search(r"\.\d+\.", name):
            if len(sides) == 2 and min(sides) >= 64:
                yield name, tensor.numel()


def share_under_muon(model, hidden):
    sizes = dict(inner_matrices(model))
    return sum(sizes[name] for name in hidden & sizes.keys()) / sum(sizes.values()) if sizes else 1


@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.variant) for n in zoo.NAMES]
)
def test_muon_has_the_inner_matrices_and_nothing_that_it_would_harm(name, record_property):
    model = zoo.build(name)
    roles = found_roles(model, gw.presets.pretrain(model, steps=100))
    hidden = {name for name, role in roles.items() if role[0] == "hidden"}
    assert not hidden & never_hidden(model)
    record_property("share", share := share_under_muon(model, hidden))
    assert share > 0.95


def test_the_sweep_has_its_sample_and_both_libraries():
    assert set(SAMPLE) < set(zoo.NAMES)
    assert len(zoo.NAMES) > 400
