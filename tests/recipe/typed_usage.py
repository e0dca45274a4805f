"""A user's code, for type checkers. Under `mypy --strict`, each `ignore` must hide an error."""

from typing import assert_type

import torch

import gradweld as gw
from gradweld.compat import tf_adam
from gradweld.recipe.transform import Transform


def accepted(model: torch.nn.Module) -> None:
    rate = gw.schedules.warmup_cosine(1e-3, 10, 100)
    rule = gw.adamw(rate, (0.9, lambda n: 0.99), weight_decay=0, lr_scale=0.5, on=gw.matrices)
    assert_type(rule, Transform)
    gw.Optimizer(model, [gw.clip_norm(1.0, "tensor"), rule, gw.ema(0.99), gw.freeze("embed.*")])
    gw.sgd(torch.tensor(0.1), momentum=rate, on=["head.*", torch.nn.Linear])
    gw.adafactor(eps=(None, 1e-3))
    gw.sparse(0.1, until=None, mask={"weight": torch.ones(2)})
    gw.fast_weights(0.1, pairs={"fast": "slow"})
    gw.compat.neon_sgd(0.1, clip_norm=5)
    gw.from_config(["mine"], transforms={"mine": tf_adam})


def refused() -> None:
    gw.adamw(learning_rate=1e-3)  # type: ignore[call-arg]
    gw.adamw(lr="1e-3")  # type: ignore[arg-type]
    gw.adamw(betas=0.9)  # type: ignore[arg-type]
    gw.adamw(on=3)  # type: ignore[arg-type]
    gw.sgd(momentum=None)  # type: ignore[arg-type]
    gw.lars()  # type: ignore[call-arg]
    gw.clip_norm(1.0, per="layer")  # type: ignore[arg-type]
    gw.accumulate(lambda n: 4)  # type: ignore[arg-type]
    gw.compat.neon_shift_adamax()  # type: ignore[call-arg]
    tf_adam(amsgrad=True)  # type: ignore[call-arg]
