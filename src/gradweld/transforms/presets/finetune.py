"""The preset for pretrained models. docs/reference/presets.md explains its numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from gradweld.errors import RecipeError
from gradweld.recipe.directives import override
from gradweld.recipe.parameters import Parameter, collect
from gradweld.recipe.resolve import Entry
from gradweld.recipe.selectors import Selector
from gradweld.recipe.transform import blamed
from gradweld.transforms.matrix.polora import polora
from gradweld.transforms.presets import patterns, rates
from gradweld.transforms.presets.frame import framed
from gradweld.transforms.presets.rates import Shape, rounded
from gradweld.transforms.presets.roles import Role, sort
from gradweld.transforms.relative import relative
from gradweld.transforms.rules import adamw

# The rates are given for a run of this length and a model of this width.
_STEPS, _WIDTH = 40, 768
# A head with more outputs than this predicts tokens, and was pretrained with the rest.
_MOST_CLASSES = 4096
_LONGEST_WARMUP = 200
_PAIR = "*lora_A*weight", "*lora_B*weight"


class _Lora(NamedTuple):
    a: Parameter
    b: Parameter
    base: nn.Module
    # The factor on BA.
    scale: float


def finetune(
    model: nn.Module,
    *,
    steps: int | None,
    lr_scale: float = 1.0,
    warmup: float | None = None,
    cooldown: float | None = None,
    weight_decay: float = 0.0,
    layer_decay: float = 1.0,
    low_memory: bool = False,
) -> list[Entry]:
    """A recipe that fine-tunes a pretrained model: all its weights, some of them, or a LoRA.

    Pretrained weights get AdamW, at a rate in proportion to their size. peft's LoRA gets `polora`,
    in proportion to the layer that it adapts. A classifier's head and other adapters get AdamW at
    a rate of their own. The numbers may be retuned in a later release.

    Args:
        steps: The number of updates, after which all rates are 0. With None, the run goes on until
            `opt.cool_down` ends it.
        lr_scale: Multiplies all rates.
        warmup: A whole number of updates, or a share of the run. By default a tenth, up to 200.
        cooldown: The same for the fall to 0. By default all the rest.
        weight_decay: For the pretrained matrices. It goes with the rate before their size does.
        layer_decay: Each block's rate is this share of the next one's.
        low_memory: Keeps the moments in int8, clips each tensor alone, and updates in the backward
            pass where `total=` or a trainer shows that a window has only one.
    """
    with blamed("presets.finetune"):
        rates.check(model, steps, lr_scale=lr_scale, layer_decay=layer_decay)
        if layer_decay > 1:
            raise RecipeError(f"layer_decay must be at most 1; got {layer_decay!r}")
        shape = Shape.of(steps, warmup, cooldown, lambda n: (min(n // 10, _LONGEST_WARMUP), n))
        entries = _entries(model, shape, lr_scale, weight_decay, layer_decay)
        return framed("finetune", entries, low_memory)


def _entries(
    model: nn.Module, shape: Shape, lr_scale: float, weight_decay: float, layer_decay: float
) -> list[Entry]:
    everyone = collect(model)[0].parameters
    found, loras = sort(model, everyone, None), list(_loras(model, everyone))
    has_vocabulary = any(len(p.tensor) > _MOST_CLASSES for p in found.heads)
    paired = {factor: lora for lora in loras for factor in (lora.a, lora.b)}
    new = {p for p in everyone if found.roles[p] is Role.ADAPTER or "lora_" in p.name}
    new = (new | set(() if has_vocabulary else found.heads)) - paired.keys()
    pretrained = [p for p in everyone if p not in new and p not in paired]

    def on(chosen: Sequence[Parameter]) -> Selector:
        return patterns.selector(chosen, everyone)

    shorter, betas = _STEPS / shape.steps, (rounded(_beta(shape.steps)), 0.999)
    recipe: list[Entry] = []
    if new:
        rate = shape.rate(rounded(1.5 / found.width * shorter ** (1 / 3)) * lr_scale)
        recipe.append(
            adamw(rate, betas, weight_decay=0.0, on=on([p for p in everyone if p in new]))
        )
    if loras:
        # Under 32 steps, the warm-up is too short for a higher rate.
        rate = shape.rate(rounded(min(0.1 * shorter**0.5, 0.0035 * shape.steps)) * lr_scale)
        recipe.append(polora(rate, pair=_PAIR, momentum=betas[0]))
    if pretrained:
        peak = 3e-3 * shorter ** (1 / 3) * (_WIDTH / found.width) ** 0.25
        recipe.append(adamw(shape.rate(rounded(peak) * lr_scale), betas, weight_decay=0.0))
        if weight_decay and (hidden := [p for p in pretrained if found.roles[p] is Role.HIDDEN]):
            recipe.append(override(weight_decay=weight_decay, on=on(hidden)))

    alike: dict[float, list[Parameter]] = defaultdict(list)
    for parameter, depth in _depths(everyone, new).items():
        factor = layer_decay**depth
        if lora := paired.get(parameter):
            # A random matrix has about this spectral norm, for elements of size 1.
            factor *= (
                len(lora.b.tensor) ** 0.5 + lora.a.tensor.shape[1:].numel() ** 0.5
            ) / lora.scale
        alike[rounded(factor)].append(parameter)
    recipe += [override(lr_scale=x, on=on(chosen)) for x, chosen in alike.items() if x != 1]
    if sized := [p for p in everyone if p not in new]:
        bases = {factor.name: lora.base for factor, lora in paired.items()}
        recipe.append(relative(like=bases or None, on=on(sized) if new else None))
    return recipe


def _beta(steps: int) -> float:
    """A short run cannot wait for a long average."""
    return min(max(1 - 12 / steps, 0.7), 0.9)


def _loras(model: nn.Module, everyone: Sequence[Parameter]) -> Iterator[_Lora]:
    """peft's, unless only one factor is trained."""
    by_id = {id(parameter.tensor): parameter for parameter in everyone}
    for module in model.modules():
        first, second, scales = (
            getattr(module, key, None) for key in ("lora_A", "lora_B", "scaling")
        )
        if not (isinstance(first, nn.ModuleDict) and isinstance(scales, dict)):
            continue
        for name in first:
            a, b = (by_id[id(each[name].weight)] for each in (first, second))  # type: ignore[index]
            fits = b.tensor.shape[1:].numel() == len(a.tensor) and scales[name] > 0
            if fits and a.tensor.requires_grad == b.tensor.requires_grad:
                yield _Lora(a, b, module.get_base_layer(), scales[name])  # type: ignore[operator]


def _depths(everyone: Sequence[Parameter], new: set[Parameter]) -> dict[Parameter, int]:
    """How many blocks follow each parameter. A block is a member of an outermost list."""

    def block(parameter: Parameter) -> tuple[str, ...] | None:
        parts = parameter.name.split(".")
        return next((tuple(parts[: i + 1]) for i, x in enumerate(parts) if x.isdigit()), None)

    blocks = list(dict.fromkeys(filter(None, map(block, everyone))))
    numbers, found, reached = {each: i for i, each in enumerate(blocks, 1)}, {}, 0
    for parameter in everyone:
        reached = numbers.get(block(parameter) or (), reached)
        is_head = parameter in new and block(parameter) is None
        found[parameter] = 0 if is_head else len(blocks) - reached
    return found
