"""An optimizer's parameters and groups, kept in step with outside edits.

Schedulers, trainers and users all write into `param_groups`. Nothing here trusts that it is as the
last step left it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor
from gradweld.params import lr_scale
from gradweld.params.blocks import Blocks
from gradweld.params.groups import Group, TransformValues
from gradweld.params.memory import Gradients
from gradweld.params.param import TrainedParam
from gradweld.params.settings import Settings
from gradweld.params.tracked import Version
from gradweld.recipe.chain import Form
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.resolve import Recipe

# The keys of a group that belong to gradweld.
PROGRESS, RULE, SKIPS = "gradweld", "gradweld_rule", "gradweld_skips"


class ParamTable:
    # The numbers of all transforms and groups. `TransformValues.places` says where each is.
    arguments: np.ndarray

    def __init__(self, recipe: Recipe, settings: Settings, model: torch.nn.Module | None) -> None:
        self.recipe = recipe
        self.settings = settings
        self.model = model
        self.version = Version()
        # That of the noise. Without the keyword, it is None until the first step or a load.
        self.seed = settings.seed
        # The optimizer's public list, which any code may edit.
        self.param_groups: list[dict[str, Any]] = []
        # In the order of `param_groups`.
        self.groups: list[Group] = []
        self.params: list[TrainedParam] = []
        self.tensors: list[torch.Tensor] = []
        self.sharded = self.has_split = self.has_complex = False
        # Every parameter in the order given. `frozen` and `idle` list the untrained ones.
        self.parameters: list[Parameter] = []
        self.frozen: list[Parameter] = []
        self.idle: list[Parameter] = []
        # The transforms other than rules, whose values are the same for all groups.
        self.others = {
            position: TransformValues(position, transform.definition, transform.arguments)
            for position, transform in recipe.transforms.items()
            if position not in recipe.rules
        }
        self._varying = [other for other in self.others.values() if other.varies]
        # The groups' forms at the last `lay_out`.
        self._forms: list[Form] = []
        # The shardings of the last gradients, if each was that of its parameter.
        self._fitting_specs: list[Any] = []
        # A group with an `lr_scale` has changed since the last step.
        self._edited = False

    @property
    def named(self) -> bool:
        return bool(self.parameters and self.parameters[0].names)

    def all_tensors(self) -> list[torch.Tensor]:
        """Those that are in `param_groups` now."""
        return [tensor for group in self.param_groups for tensor in group["params"]]

    def lists_its_groups(self) -> bool:
        """False once other code has changed which tensors are in `param_groups`."""
        groups, live = self.groups, self.param_groups
        return len(groups) == len(live) and all(map(Group.has_its_tensors, groups, live))

    def read_groups(self, updates: int, advance: bool) -> None:
        """Takes the values in `param_groups` into `arguments`, after this many updates.

        With `advance`, schedules move to the coming update. Without, nothing visible changes.
        """
        updates = updates if advance else max(updates - 1, 0)
        for other in self._varying:
            other.take({**other.declared, **other.at(updates)})
        for group, values, form in zip(self.groups, self.param_groups, self._forms, strict=True):
            if advance and (group.scheduled or group.borrowed):
                group.advance(values, updates)
            if group.read(values) and group.numbers["lr_scale", 0] != 1:
                self._edited = True
            if group.form is not form:
                self.version.advance()
        if advance and self._edited:
            if lr_scale.is_applied_twice(self.groups):
                raise RecipeError(lr_scale.TWICE)
            self._edited = False

    def replace_param_groups(self, param_groups: list[dict[str, Any]]) -> None:
        self.param_groups = param_groups

    def list_parameters(
        self, everyone: list[Parameter], frozen: list[Parameter], idle: list[Parameter]
    ) -> None:
        self.parameters, self.frozen, self.idle = everyone, frozen, idle

    def list_groups(self, groups: list[Group], live: Sequence[dict[str, Any]]) -> None:
        """Numbers the parameters of these groups. `live` has their entries in `param_groups`."""
        self.groups, self.params, self.param_groups[:] = groups, [], live
        for number, (group, values) in enumerate(zip(groups, live, strict=True)):
            group.tensors = list(values["params"])
            for param in group.params:
                param.number, param.group = len(self.params), number
                self.params.append(param)
        self.tensors[:] = [param.tensor for param in self.params]
        self._forms = [group.form for group in groups]
        self.version.advance()

    def lay_out(self, blocks: Blocks) -> None:
        """Finds this rank's part of each parameter, and each number's place in `arguments`."""
        self._forms, self._fitting_specs = [group.form for group in self.groups], []
        self.sharded = any(map(dtensor.is_distributed, self.tensors))
        if self.sharded or self.settings.shard_state:
            for group in self.groups:
                # gradweld cannot divide state whose structure it does not know.
                splits = self.settings.shard_state and not group.definition.opaque_state
                for param in group.params:
                    blocks.divide(param, splits)
        self.has_split = any(param.is_split for param in self.params)
        self.has_complex = any(tensor.dtype.is_complex for tensor in self.tensors)
        everyone = [*self.others.values(), *self.groups]
        self.arguments, start = np.zeros(sum(len(values.numbers) for values in everyone)), 0
        for values in everyone:
            values.publish(self.arguments, start)
            start += len(values.numbers)

    def local_parts(self, gradients: Gradients) -> Gradients:
        """This rank's part of each gradient. One that is sharded otherwise takes a collective."""
        specs = torch_private.specs(gradients)
        # FSDP2 uses the same objects in every step, so thousands of tensors need no second look.
        known = self._fitting_specs
        if not (len(known) == len(specs) and all(map(operator.is_, specs, known))):
            if not all(map(_sharded_alike, specs, self.params)):
                return [
                    g if spec is None else dtensor.part_for(param.tensor, g, param.placement.region)
                    for param, spec, g in zip(self.params, specs, gradients, strict=True)
                ]
            self._fitting_specs = specs
        return dtensor.locals_of(gradients)


def _sharded_alike(spec: Any, param: TrainedParam) -> bool:
    if spec is None:
        return True
    (own,) = torch_private.specs([param.tensor])
    return own is not None and spec.placements == own.placements and spec.mesh is own.mesh
