"""What the classes of `gw.optim` have in common."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from gradweld.errors import RecipeError
from gradweld.interop.distributed import checkpoints
from gradweld.optimizer import Optimizer
from gradweld.params.construction import before_ranks
from gradweld.params.like_torch.groups import FLAGS
from gradweld.recipe.transform import Definition


class DropIn(Optimizer):
    _rule: ClassVar[Definition]

    def _start(self, given: dict[str, Any], **fixed: Any) -> None:
        """`given` is the constructor's `locals()`, and `fixed` has more arguments of the rule."""
        rule = self._rule
        values = {key: value for key, value in given.items() if key in rule.arguments}
        flags = {key: given[key] for key in FLAGS if key in given}
        options = given["options"]
        with before_ranks(given["params"], options.get("group"), options.get("stages")) as params:
            recipe, is_list = [rule(**values, **fixed)], isinstance(params, list | tuple)
            if is_list and params and type(self).add_param_group is not DropIn.add_param_group:
                params = self._through_subclass(params, values | flags)
            for group in [flags, *(params if is_list else ())]:
                _refuse_unsupported(group if isinstance(group, Mapping) else {})
        Optimizer.__init__(self, params, recipe, **options)
        # Only torch's keys, so that `type(opt)(params, **opt.defaults)` works as it does there.
        self.defaults = {k: v for k, v in self.defaults.items() if k in values} | flags
        for group in self.param_groups:
            group |= {key: value for key, value in flags.items() if key not in group}

    def _through_subclass(self, params: Any, defaults: dict[str, Any]) -> list[dict[str, Any]]:
        """torch's constructor gives each group to `add_param_group`. A subclass may rely on it."""
        self.defaults = defaults
        for group in params if isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)
        groups: list[dict[str, Any]] = vars(self).pop("_first_groups", [])
        return groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As in torch, the dict becomes the group, and takes what it lacks from `defaults`."""
        if not hasattr(self, "_engine"):
            torch.optim.Optimizer.add_param_group(self, param_group)
            return
        if isinstance(param_group, dict):
            self._engine.team.topology.together(lambda: _refuse_unsupported(param_group))
            (rule,) = self._engine.table.recipe.rules.values()
            for key, value in self.defaults.items():
                spec = rule.definition.arguments.get(key)
                if spec is None or not spec.scheduled(rule.arguments[key]):
                    param_group.setdefault(key, value)
        super().add_param_group(param_group)

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """As in torch: the state of each parameter that has had a gradient."""
        if not self._engine.store.state:
            self._complete_for_distributed_checkpoint()
        return super().state

    @state.setter
    def state(self, state: Mapping[torch.Tensor, Any]) -> None:
        vars(Optimizer)["state"].fset(self, state)

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, in torch's layout. It loads with `weights_only=True`."""
        self._complete_for_distributed_checkpoint()
        return super().state_dict()

    def _complete_for_distributed_checkpoint(self) -> None:
        """A distributed checkpoint loads only the keys that the optimizer has, and needs them all.

        If it finds no state, torch makes up a step at a rate of 0. That step would count as an
        update, and a loss scale, a schedule or SparseAdam would refuse it.
        """
        if checkpoints.is_caller():
            self._engine.refresh(advance=False)
            self._engine.store.publish(self._engine.store.require_trainable())

    def explain(self, *, program: bool = False, ranks: int | None = None) -> str:
        """What a step will do with each parameter, whether or not it has had a gradient."""
        self._engine.refresh(advance=False)
        self._engine.store.require_trainable()
        return super().explain(program=program, ranks=ranks)


def _refuse_unsupported(flags: Mapping[str, Any]) -> None:
    if flags.get("differentiable"):
        raise RecipeError("differentiable=True is not supported. Use torch.optim for that")
