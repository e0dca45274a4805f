"""What the classes of `gw.optim` have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from gradweld.distributed.construction import before_ranks
from gradweld.errors import RecipeError
from gradweld.optimizer import Optimizer
from gradweld.params.like_torch import FLAGS
from gradweld.recipe.transform import Definition


class DropIn(Optimizer):
    _rule: ClassVar[Definition]

    def _start(self, given: dict[str, Any]) -> None:
        """`given` is the constructor's `locals()`."""
        rule = self._rule
        values = {key: value for key, value in given.items() if key in rule.arguments}
        flags = {key: given[key] for key in FLAGS if key in given}
        options = given["options"]
        with before_ranks(given["params"], options.get("group"), options.get("stages")):
            _refuse_unsupported(flags)
            recipe = [rule(**values)]
        Optimizer.__init__(self, given["params"], recipe, **options)
        self.defaults |= flags
        for group in self.param_groups:
            group |= {key: value for key, value in flags.items() if key not in group}
            _refuse_unsupported(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch, the dict becomes the group, and takes what it lacks from `defaults`."""
        if isinstance(param_group, dict) and param_group:
            self._engine.table.topology.together(lambda: _refuse_unsupported(param_group))
            (rule,) = self._engine.table.recipe.rules.values()
            for key, value in self.defaults.items():
                spec = rule.definition.arguments.get(key)
                if spec is None or not spec.scheduled(rule.arguments[key]):
                    param_group.setdefault(key, value)
        super().add_param_group(param_group)


def _refuse_unsupported(flags: Mapping[str, Any]) -> None:
    for key in ("capturable", "differentiable"):
        if flags.get(key):
            raise RecipeError(f"{key}=True is not supported. Use torch.optim for that")
