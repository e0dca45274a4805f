"""What the classes of `gw.optim` have in common."""

from __future__ import annotations

from typing import Any

from gradweld.errors import RecipeError
from gradweld.optimizer import Optimizer
from gradweld.recipe.transform import Definition


class DropIn(Optimizer):
    def _start(self, rule: Definition, given: dict[str, Any]) -> None:
        """`given` is the constructor's `locals()`."""
        values = {key: value for key, value in given.items() if key in rule.arguments}
        flags = {key: given[key] for key in _FLAGS if key in given}
        _refuse_unsupported(flags)
        Optimizer.__init__(self, given["params"], [rule(**values)], **given["options"])
        self.defaults |= flags
        for group in self.param_groups:
            self._complete(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        count = len(self.param_groups)
        super().add_param_group(param_group)
        for group in self.param_groups[count:]:
            self._complete(group)

    def _complete(self, group: dict[str, Any]) -> None:
        for key in (key for key in _FLAGS if key in self.defaults):
            group.setdefault(key, self.defaults[key])
        _refuse_unsupported(group)


_FLAGS = ("foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay")


def _refuse_unsupported(flags: dict[str, Any]) -> None:
    for key in ("capturable", "differentiable"):
        if flags.get(key):
            raise RecipeError(f"{key}=True is not supported. Use torch.optim for that")
