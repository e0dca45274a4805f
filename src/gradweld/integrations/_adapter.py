"""One `gw.Optimizer` as its trainer sees it. The adapters reach inside it through this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from gradweld.engine import backward, changes
from gradweld.engine.gradients import others, sweeps
from gradweld.engine.gradients.window import EMPTY, SPENT
from gradweld.engine.step import Engine
from gradweld.errors import RecipeError
from gradweld.integrations._clipping import is_clip, is_own_norm_clip
from gradweld.integrations._edits import Edits
from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor
from gradweld.optimizer import Optimizer, eagerly
from gradweld.params import seeds
from gradweld.params.checkpoint.format import BUFFERS, listed_as
from gradweld.params.groups import SCHEDULER_TRACES, Group
from gradweld.params.table import PROGRESS, RULE, ParamTable
from gradweld.recipe import parameters
from gradweld.recipe.directives import Freeze

_SCALER_DEFAULTS = {
    "scale": 2.0**16,
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
}


def missing(name: str, error: ModuleNotFoundError) -> ModuleNotFoundError:
    packages = "transformers accelerate" if name == "transformers" else name
    return ModuleNotFoundError(
        f"gradweld.integrations.{name} needs {error.name}. Run: pip install --upgrade {packages}",
        name=error.name,
    )


def tensors_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def has_own_hook(owner: object, names: Iterable[str], trainer: str) -> bool:
    """Whether one of these methods comes from outside the trainer's package."""
    hooks = (getattr(owner, name) for name in names if hasattr(owner, name))
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return any(home.partition(".")[0] not in (trainer, "gradweld") for home in homes)


@contextmanager
def changed(owner: object, name: str, value: Any) -> Iterator[None]:
    """Gives one object another attribute for a while."""
    before = {key: old for key, old in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


class Adapter:
    """Says which jobs the recipe does, and lets the trainer do the rest."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._joined: list[nn.Module] | None = None
        # The batch of the last pass, and its weight.
        self._last: tuple[object, Any] | None = None
        # The number of updates before its first run under Trainer.
        self.first_update: int | None = None

    # Not attributes: a copy of the adapter must reach them through the optimizer's copy.

    @property
    def engine(self) -> Engine:
        return self.optimizer._engine

    @property
    def _table(self) -> ParamTable:
        return self.engine.table

    # What the recipe does.

    @property
    def clips(self) -> bool:
        return any(map(is_clip, self._table.recipe.transforms.values()))

    def limits_gradient(self) -> bool:
        """As `clips`, but it also finds the user's own norm clips, which takes a trace."""
        return self.clips or any(map(is_own_norm_clip, self._table.recipe.transforms.values()))

    @property
    def averages(self) -> bool:
        return any(t.definition.view for t in self._table.recipe.transforms.values())

    @property
    def evaluated(self) -> list[str | None]:
        """The names of the averages that may stand in for the model, the default first.

        A teacher's does not: its module can be evaluated as it is, beside the live model.
        """
        recipe = self._table.recipe
        averages = (t.arguments for t in recipe.averages.values())
        taught = {each["name"] for each in averages if each["into"] is not None}
        names = [name for name in recipe.average_names if name not in taught]
        return sorted(names, key=lambda name: name is not None)

    @property
    def stops_gradients(self) -> bool:
        return any(isinstance(e, Freeze) and e.stop_gradient for e in self._table.recipe.entries)

    @property
    def scales_loss(self) -> bool:
        return self._table.settings.loss_scale is not None

    def schedules(self, name: str) -> bool:
        return any(name in group.scheduled for group in self._table.groups)

    def values(self, name: str, updates: int) -> Iterator[list[Any]]:
        """For each group, what the recipe gives an argument of its rule in the first `updates`."""
        for group in (group for group in self._table.groups if name in group.declared):
            values = [] if name in group.scheduled else [group.declared[name]]
            # A schedule need not be defined past the end of the run.
            with suppress(Exception):
                for update in range(updates if name in group.scheduled else 0):
                    values.append(group.at(update)[name])
            yield values

    def uses(self, value: object) -> bool:
        """Whether this very object is an argument in the recipe."""
        transforms = self._table.recipe.transforms.values()
        return any(each is value for t in transforms for each in t.arguments.values())

    @property
    def rules(self) -> set[str]:
        return {rule.definition.__name__ for rule in self._table.recipe.rules.values()}

    # Setting up.

    def join(self, models: Iterable[nn.Module]) -> None:
        """Finds the replicas from the trainer's wrappers, which came after the optimizer."""
        if (models := list(models)) == self._joined:
            return
        self.engine.refresh(advance=False)
        self._follow_frozen()
        own = set(tensors_of(self.optimizer))
        ours = [model for model in models if not own.isdisjoint(model.parameters())]
        changes.join(self.engine, nn.ModuleList(ours))
        self._joined = models

    def _follow_frozen(self) -> None:
        """When Accelerate shards a model, it replaces only the tensors in `param_groups`."""
        if (model := self._table.model) is not None:
            self.engine.team.topology.wrappers.reshard()
            for parameter in self._table.frozen + self._table.idle:
                tensor = parameters.find(model, parameter.name)
                if tensor is not None and dtensor.is_distributed(tensor):
                    parameter.tensor = tensor

    def add_appended_groups(self) -> None:
        """Takes on the groups that a fine-tuning callback has put back before a resume."""
        live, known = self.optimizer.param_groups, len(self._table.groups)
        appended, live[known:] = live[known:], []
        for group in appended:
            if not self._table.named:
                group.pop("param_names", None)
            self.optimizer.add_param_group(
                {key: value for key, value in group.items() if key not in (PROGRESS, RULE)}
            )
        for group in live if appended else ():
            group[PROGRESS] = vars(self.engine.progress)

    def replace_scaler(self, scaler: Any, setting: str) -> None:
        """Raises unless the trainer's GradScaler can be dropped for the optimizer's loss scale."""
        if scaler is None or not scaler.is_enabled():
            return
        if not self.scales_loss:
            raise RecipeError(
                f"{setting} brings a GradScaler, whose job is the optimizer's here. Give the "
                'optimizer loss_scale="dynamic", and it takes the scaler\'s place'
            )
        state = scaler.state_dict()
        if custom := {key: state[key] for key, v in _SCALER_DEFAULTS.items() if state[key] != v}:
            raise RecipeError(
                f"the optimizer has a loss scale, and so has a GradScaler with {custom}. Remove "
                "the scaler's settings, and write them as loss_scale=gw.DynamicScale(...)"
            )

    def continue_scaler(self, state: Mapping[str, Any]) -> None:
        """A dynamic loss scale goes on from a GradScaler's saved state."""
        if state and self._table.settings.dynamic is not None:
            counters = {"loss_scale": state["scale"], "clean_steps": state["_growth_tracker"]}
            self.engine.progress.take(counters)
            self.engine.outcomes.tell_graphs()

    def check_clip(self, setting: str) -> None:
        if self.clips:
            raise RecipeError(f"the recipe clips, and {setting} would clip again. Remove one")
        if self._table.settings.update_in_backward:
            raise RecipeError(
                f"update_in_backward=True leaves no gradient for {setting} to clip. Turn that off"
            )

    # Gradients.

    def backward(self, loss: Tensor, *args: Any, **options: Any) -> None:
        """`Optimizer.backward`, with what a trainer knows of its window. See `backward.run`."""
        eagerly(backward.run)(self.engine, loss, *args, **options)

    def continues(self, batch: object) -> bool:
        """Whether the window's last pass was of this batch."""
        return self.is_in_window and self._last is not None and self._last[0] == batch

    def backward_of(
        self, batch: object, loss: Tensor, weight: Any, summed: bool, **options: Any
    ) -> None:
        """A loss without a weight adds to its batch's earlier ones, as it does in the trainers."""
        if is_further := weight is None and self.continues(batch):
            assert self._last is not None
            weight = self._last[1]
        weight = 1 if weight is None else weight
        self.backward(loss, weight, summed, adds_weight=not is_further, **options)
        self._last = batch, weight

    @property
    def is_in_window(self) -> bool:
        """Whether it has run backward passes whose gradients no step has used."""
        return self.engine.window.phase not in (EMPTY, SPENT)

    @property
    def has_gradients(self) -> bool:
        return any(gradient is not None for gradient in self.engine.window.gradients())

    def is_reached_by(self, other: Adapter) -> bool:
        """Whether it has gradients from the passes in the other's present window."""
        sums = other.engine.window.sums
        return sums is not None and sums.others.origin in others.origins(self._table.tensors)

    def leaves(self) -> list[Tensor]:
        """Its parameters as autograd's graph has them. Under FSDP2 those are gathered copies."""
        own = set(tensors := tensors_of(self.optimizer))
        units = self.engine.team.topology.wrappers.units
        pairs = (pair for unit in units for pair in torch_private.gathered_parameters(unit))
        return tensors + [
            t for t, record in pairs if torch_private.sharded_parameter(record) in own
        ]

    def show_true_gradient(self) -> None:
        """`unscale()` for the trainer's hooks, which may not need it, so it refuses nothing."""
        self.engine.complete_window()
        if self._needs_unscale:
            if self.engine.window.carried_scale != 1:
                # fp16 would lose the small values. `stepping` gives the type back.
                _retype(self._table.tensors, torch.float16, torch.float32)
            self.optimizer.unscale()

    @property
    def _needs_unscale(self) -> bool:
        is_freed = self._table.settings.always_in_backward or self.engine.begun is not None
        return self.scales_loss and not is_freed

    @contextmanager
    def stepping(self, read_before: bool, read_after: bool) -> Iterator[Callable[[], None]]:
        """Surrounds a step, so that hooks before or after it find no loss scale on the gradient.

        Call what it gives once the window's last backward pass is over. A gradient that is read
        only afterwards is unscaled only then, so such a hook changes no bit of the update.
        """
        optimizer, loss_scale = self.optimizer, 1.0
        read_before = read_before or bool(torch_private.hooks(optimizer, "step_pre"))
        read_after = read_after or bool(torch_private.hooks(optimizer, "step_post"))

        def before() -> None:
            nonlocal loss_scale
            self.engine.complete_window()
            if read_before:
                self.show_true_gradient()
            loss_scale = self.engine.window.carried_scale

        def after(*_: Any) -> None:
            if loss_scale != 1 and self._needs_unscale:
                sweeps.separate(self._table.tensors)
                sweeps.multiply(self._table.tensors, 1 / loss_scale)

        with ExitStack() as stack:
            if self._needs_unscale:
                stack.callback(_retype, self._table.tensors, torch.float32, torch.float16)
            if read_after:
                hook = stack.enter_context(optimizer.register_step_post_hook(after))
                torch_private.run_first(optimizer, "step_post", hook.id)
            yield before

    # Schedules.

    def _scheduling(self, name: str) -> list[tuple[Group, dict[str, Any]]]:
        pairs = zip(self._table.groups, self._table.param_groups, strict=False)
        return [(group, live) for group, live in pairs if name in group.scheduled]

    def show_next_rate(self) -> None:
        """Writes the next update's rate into the groups, as a torch scheduler would have."""
        # A step whose outcome is still on the device counts. The next one corrects that if need be.
        updates = self.engine.progress.updates + (self.engine.outcomes.pending is not None)
        for group, live in self._scheduling("lr"):
            group.advance(live, updates)

    def rewind(self) -> None:
        """Starts the recipe's schedules anew. Each parameter keeps its state and its own count."""
        self.engine.refresh(advance=False)
        self.engine.progress.take({"updates": self.first_update or 0})
        for group in self._table.groups:
            group.follow(None)
        seeds.renew(self.engine.store)
        self.engine.restart()
        self.engine.outcomes.tell_graphs()

    def forget_trainer_schedule(self) -> None:
        """Removes what a scheduler that the trainer has since dropped left in the groups."""
        for _, live in self._scheduling("lr"):
            live.pop(SCHEDULER_TRACES["lr"], None)

    @contextmanager
    def rate_from_trainer(self) -> Iterator[None]:
        """A step inside takes `lr` from the groups, and not from the recipe's schedule."""
        declared = [(group, group.declared) for group, _ in self._scheduling("lr")]
        self.forget_trainer_schedule()
        for group, live in self._scheduling("lr"):
            rate = group.written["lr"] = live["lr"]
            group.declared = {**group.declared, "lr": lambda _, rate=rate: rate}
        try:
            yield
        finally:
            for group, before in declared:
                group.declared = before

    # Checkpoints.

    def whole(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Under `shard_state`, it gathers the state, as the trainers save only rank 0's."""
        if not self._table.has_split:
            return state_dict

        def gathered(value: Any) -> Any:
            return dtensor.whole(value).cpu() if dtensor.is_distributed(value) else value

        return state_dict | {"state": tree_map(gathered, state_dict["state"])}

    @contextmanager
    def saving_whole(self) -> Iterator[None]:
        """Inside, `state_dict()` gives the whole state without the other ranks' help."""
        with ExitStack() as stack:
            if self._table.has_split:
                whole = self.whole(self.optimizer.state_dict())
                stack.enter_context(self.optimizer.register_state_dict_post_hook(lambda *_: whole))
            yield

    # Averages.

    @property
    def edits(self) -> Edits:
        """Only an optimizer with an average to evaluate is watched, from the first call on."""
        if (edits := self.engine.observer(Edits)) is None:
            edits = Edits(self._table)
            self.engine.observers += [edits] * bool(self.evaluated)
        return edits

    def end_run(self) -> None:
        if self.evaluated:
            self.edits.end_run()

    def has_other_weights(self) -> bool:
        """Whether weights were loaded or edited, which the average then does not stand for."""
        is_other = self.edits.is_other_model()
        # Whole replicas need no message, so that one of them alone can save the model.
        if self._table.sharded or self._table.has_split:
            return self.engine.peers.anywhere(is_other)
        return is_other

    def restart_averages(self) -> None:
        """Those that are evaluated start anew, as after a checkpoint that lacked them."""
        averages, traces = self._table.recipe.averages, self.engine.store.traces
        places = {place for place, t in averages.items() if t.arguments["into"] is None}
        signatures = {param.signature for param in self._table.params}
        links = (link for each in signatures for link in traces.links(each))
        keys = {s.key for link in links if link.position in places for s in link.states.values()}
        prefixes = {t.definition.prefix(t.arguments) for i, t in averages.items() if i in places}
        keys |= {listed_as(prefix + BUFFERS) for prefix in prefixes}
        saved = self.optimizer.state_dict()
        for state in saved["state"].values():
            for key in [key for key in state if listed_as(key) in keys]:
                del state[key]
        changes.load_checkpoint(self.engine, saved, strict=False, hyperparameters=False)

    @contextmanager
    def averaged(self, wanted: bool) -> Iterator[None]:
        """`Optimizer.averaged()`, but edited weights stay. It may be nested, as trainers need."""
        if not wanted or not self.evaluated or self.engine.swapped or self.has_other_weights():
            yield
            return
        with ExitStack() as stack:
            # State that is first allocated in inference mode could not be trained on afterwards.
            with torch.inference_mode(False), torch.no_grad():
                kept = [(part, part.clone()) for part in map(dtensor.local, self.edits.in_run)]
                stack.enter_context(self.optimizer.averaged(self.evaluated[0]))
                for part, value in kept:
                    part.copy_(value)
                self.edits.accept()
            yield

    def keep_averaged(self, model: nn.Module) -> None:
        """Leaves the averaged weights in the model, in place of the live ones."""
        tensors = [*tensors_of(self.optimizer), *model.buffers()]
        with self.optimizer.averaged(self.evaluated[0]):
            values = [tensor.detach().clone() for tensor in tensors]
        with torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)


def _retype(tensors: Iterable[Tensor], old: torch.dtype, new: torch.dtype) -> None:
    """Changes the type of fp16 weights' gradients. A shard's stays, and `unscale()` refuses it."""
    for tensor in tensors:
        if tensor.dtype is torch.float16 is tensor.grad_dtype and tensor.grad is not None:
            if tensor.grad.dtype is old and not dtensor.is_distributed(tensor):
                # torch refuses to assign another type, and DDP's own object must keep its bucket.
                values = tensor.grad.to(new)
                tensor.grad = tensor.grad.detach() if old is tensor.dtype else values
                tensor.grad.data = values
