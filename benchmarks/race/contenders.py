"""The three ways to update a model. Each returns a function that steps and clears the gradients."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

import gradweld as gw
from benchmarks.peers import fastest_muon

Setting = Mapping[str, float]
Update = Callable[[], None]
# Takes the model and the number of steps.
Contender = Callable[[nn.Module, int], Update]


def preset(model: nn.Module, steps: int) -> Update:
    opt = gw.Optimizer(model, gw.presets.pretrain(model, steps=steps))

    def update() -> None:
        opt.step()
        opt.zero_grad()

    return update


def adamw(setting: Setting, model: nn.Module, steps: int) -> Update:
    hidden, others = groups(setting, model)
    betas = setting["beta1"], setting["beta2"]
    opt = torch.optim.AdamW([hidden, *others], betas=betas, weight_decay=0.0, fused=True)
    return _clipped_and_scheduled([opt], setting, model, steps)


def muon(setting: Setting, model: nn.Module, steps: int) -> Update:
    hidden, others = groups(setting, model)
    betas = setting["beta1"], setting["beta2"]
    # torch's Muon takes only matrices, so it gets flat views of the convolutions' weights.
    flat = {p: p.detach().flatten(1) for p in hidden["params"] if p.ndim > 2}
    hidden["params"] = [flat.get(p, p) for p in hidden["params"]]
    optimizers = [
        fastest_muon(hidden["params"][0].device.type)([hidden], momentum=setting["momentum"]),
        torch.optim.AdamW(others, betas=betas, weight_decay=0.0, fused=True),
    ]
    step = _clipped_and_scheduled(optimizers, setting, model, steps)

    def update() -> None:
        for weight, view in flat.items():
            view.grad = weight.grad.view_as(view)
        step()
        for weight in flat:
            weight.grad = None

    return update


RIVALS = {"adamw": adamw, "muon": muon}


def rate_factor(step: int, steps: int, warmup: float, cooldown: float) -> float:
    """The preset's shape of schedule. `cooldown` is a share of the steps after the warm-up."""
    rising = round(warmup * steps)
    falling = max(cooldown * (steps - rising), 1)
    return min((step + 1) / (rising + 1), 1, (steps - step) / falling)


def groups(setting: Setting, model: nn.Module) -> tuple[dict, list[dict]]:
    """The preset's groups, so that the rivals too have a rate for each."""
    hidden = [p for p in model.blocks.parameters() if p.ndim >= 2]
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d))
    taken = set(hidden)
    outer = [layer.weight for layer in layers if layer.weight not in taken]
    taken.update(outer)
    rest = [p for p in model.parameters() if p not in taken]
    others = [
        {"params": outer, "lr": setting["head_lr"]},
        {"params": rest, "lr": setting["embedding_lr"]},
    ]
    return {"params": hidden, "lr": setting["lr"], "weight_decay": setting["decay"]}, others


def _clipped_and_scheduled(
    optimizers: list[torch.optim.Optimizer], setting: Setting, model: nn.Module, steps: int
) -> Update:
    def factor(step: int) -> float:
        return rate_factor(step, steps, setting["warmup"], setting["cooldown"])

    schedulers = [torch.optim.lr_scheduler.LambdaLR(opt, factor) for opt in optimizers]
    parameters = list(model.parameters())

    def update() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0)
        for opt, scheduler in zip(optimizers, schedulers, strict=True):
            opt.step()
            opt.zero_grad()
            scheduler.step()

    return update
