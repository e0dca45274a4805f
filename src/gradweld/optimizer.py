"""`gw.Optimizer`: the public face of a recipe, as a `torch.optim.Optimizer`."""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal, Self, TypeVar, overload

import torch

from gradweld.engine import backward, changes, grad_scaler, graphs
from gradweld.engine.assembly import add_observers
from gradweld.engine.averages import averaging
from gradweld.engine.monitor.diagnosis import diagnose
from gradweld.engine.monitor.monitor import monitor_of
from gradweld.engine.monitor.stats import Stats
from gradweld.engine.pickles import legacy, pickling
from gradweld.engine.report import Report
from gradweld.engine.step import Engine
from gradweld.engine.text import explain, listing, summary
from gradweld.engine.text.ranks import described
from gradweld.engine.unscale import unscale
from gradweld.errors import RecipeError
from gradweld.interop import collector, cuda, torch_private
from gradweld.params import construction, seeds
from gradweld.params.agreement import checked_ties
from gradweld.params.checkpoint.findings import Loaded
from gradweld.params.checkpoint.save import save
from gradweld.params.groups import Group
from gradweld.params.settings import DynamicScale, Settings
from gradweld.params.table import PROGRESS, ParamTable
from gradweld.recipe import parameters
from gradweld.recipe.resolve import Recipe, RecipeLike
from gradweld.recipe.selectors import On, select
from gradweld.recipe.transform import Definition

Model = (
    torch.nn.Module
    | Mapping[str, torch.Tensor]
    | Iterable[tuple[str, torch.Tensor]]
    | Iterable[torch.Tensor]
    | Iterable[dict[str, Any]]
)
Loss = TypeVar("Loss")
Result = TypeVar("Result")


class Optimizer(torch.optim.Optimizer):
    """Everything between the loss and the next forward pass, declared as one recipe.

    Args:
        model: A module, a mapping of names to parameters, or `named_parameters()`. Unnamed
            parameters and torch-style groups work too, without name patterns.
        recipe: A list of transforms in the order gradient, rule, update, constraint, average.
        average: Divide by the window's total weight. False gives the weighted sum.
        loss_scale: A number, "dynamic" or a `DynamicScale`. `backward` and `scale` apply it.
        nonfinite: What a gradient with inf or NaN does to the step: "skip", "raise" or "ignore".
        max_skips: More skips than this in a row raise `NonFiniteError`.
        rounding: How 16-bit weights are written. "exact" keeps their low bits in the state, and
            gives the result of fp32 master weights.
        state_dtype: The type of the rules' moments: fp32 (None), torch.bfloat16 or torch.int8.
            "match" gives bf16 to 16-bit weights, and fp32 to the others.
        update_in_backward: Update each parameter as soon as its gradient is there, and free it.
            "auto" does so only where it can, and where `total=` shows a window of one pass.
        seed: Seeds all noise. By default it follows from the weights at the first step, or from a
            loaded checkpoint. torch's global generator is never used.
        group: The ranks that share this model's data or shards, as a process group or a device
            mesh. Found from DDP or from DTensors if left out; "local" says that there are none.
        stages: The process group of a pipeline, with one rank for each stage.
        tied: Lists of names that are one weight, with a copy on each of several stages.
        backend: "auto", "llvm", "triton" or "torch". A named back end never falls back silently.
        shard_state: Under DDP, each replica keeps and updates only its share of the state, and the
            weights are exchanged after the write. Save with `torch.distributed.checkpoint`.
    """

    # The one rule of a drop-in, whose `param_groups` and `state` mean exactly what torch's do.
    _rule: ClassVar[Definition | None] = None

    def __init__(
        self,
        model: Model,
        recipe: RecipeLike,
        *,
        average: bool = True,
        loss_scale: float | Literal["dynamic"] | DynamicScale | None = None,
        nonfinite: Literal["skip", "raise", "ignore"] = "skip",
        max_skips: int = 100,
        rounding: Literal["stochastic", "nearest", "exact"] = "stochastic",
        state_dtype: torch.dtype | str | None = None,
        update_in_backward: bool | Literal["auto"] | None = None,
        seed: int | None = None,
        group: Any = None,
        stages: Any = None,
        tied: Sequence[Sequence[str]] | None = None,
        backend: Literal["auto", "llvm", "triton", "torch"] = "auto",
        shard_state: bool = False,
    ) -> None:
        module = parameters.module_of(model)
        with collector.paused():
            sources, topology = construction.begin(model, group, stages)
        with topology.all_or_none(), collector.paused():
            checked = Recipe(recipe)
            asked = {k: v for each in checked.presets.values() for k, v in each.options.items()}
            if update_in_backward is None:
                update_in_backward = asked.get("update_in_backward", False)
            settings = Settings(
                average,
                loss_scale,
                nonfinite,
                max_skips,
                rounding,
                asked.get("state_dtype") if state_dtype is None else state_dtype,  # type: ignore[arg-type]
                update_in_backward,
                seed,
                backend,
                shard_state,
            )
            if not average:
                topology.check_replicas()
            table = ParamTable(checked, settings, module)
            ties = checked_ties(tied, topology)
            self._engine = engine = Engine(table, topology, like_torch=self._rule is not None)
            add_observers(engine)
            # torch's constructor insists on adding a group. The recipe makes the real ones below.
            vars(self)["add_param_group"] = lambda _: None
            super().__init__([{}], {})
            del vars(self)["add_param_group"]
            # torch's constructor has set a plain `state`, and kept no reference to it.
            engine.store.replace({}, is_shared=False)
            with engine.relisting():
                self._admit(sources)
                engine.roster.add(sources, ties)
            for observer in engine.observers:
                observer.refreshed(advance=False)
            for position, rule in reversed(table.recipe.rules.items()):
                self.defaults |= Group(position, rule.definition, rule.arguments).initial()
        seeds.agree(engine.store)
        for observer in engine.observers:
            observer.restarted()

    # Both live in the engine, so that a trainer's wrapper of this object cannot fork them.

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """As in torch: one dict for each group, whose values may be edited between steps."""
        if not hasattr(self, "_engine"):
            # A subclass of a drop-in is being shown the constructor's groups.
            return vars(self).setdefault("_first_groups", [])  # type: ignore[no-any-return]
        return self._engine.table.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._engine.table.replace_param_groups(groups)

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """As in torch: each parameter's state, which may be read and edited between steps."""
        self._engine.outcomes.settle()
        return self._engine.store.hand_out()

    @state.setter
    def state(self, state: Mapping[torch.Tensor, Any]) -> None:
        self._engine.store.replace(state)

    @property
    def report(self) -> Report:
        """What the last step did."""
        self._engine.outcomes.settle()
        grad_scaler.notice_skip(self._engine)
        return self._engine.outcomes.report

    @property
    def stats(self) -> Stats | None:
        """What the recipe's `gw.monitor()` saw in the last step; None before the first."""
        if self._rule is not None:
            raise AttributeError("a drop-in has no monitor. Use gw.Optimizer with gw.monitor()")
        return monitor_of(self._engine).last

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler asks this just before it calls `step`, or does not. With True, Lightning
        # refuses to clip and Accelerate cannot see a skip.
        grad_scaler.expect_step(self._engine)
        return False

    def backward(
        self,
        loss: torch.Tensor,
        weight: float | torch.Tensor = 1,
        summed: bool = False,
        *,
        total: float | torch.Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: torch.Tensor | Iterable[torch.Tensor] | None = None,
    ) -> None:
        """Runs the backward pass of one micro-batch.

        `loss` is the mean over `weight` items, or their sum if `summed`. Afterwards `.grad` is the
        gradient of all the window's items so far, however they were split, on every leaf that they
        have reached. `total` is this rank's weight in the whole window, if you know it in advance:
        that saves a pass over the gradients in each call. The last three arguments are those of
        `Tensor.backward`.

        - `retain_graph`: each call is still a micro-batch, and adds its weight. To sum two losses
          of the same items, add them and make one call.
        - `create_graph`: `.grad` gets a graph, which leads to the whole batch's gradient.
        - `inputs`: only these tensors get a gradient. The call's weight counts for the whole window
          all the same.
        """
        eagerly(backward.run)(
            self._engine,
            loss,
            weight,
            summed,
            total,
            retain_graph=retain_graph,
            create_graph=create_graph,
            inputs=inputs,
        )

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, for code that runs the backward pass itself."""
        return eagerly(backward.scale)(self._engine, loss)

    def add_weight(self, weight: float | torch.Tensor) -> None:
        """Declares that `opt.scale(total).backward()` was of a loss summed over `weight` items."""
        eagerly(backward.add_weight)(self._engine, weight)

    def unscale(self) -> None:
        """Takes the loss scale off `.grad`, in place. Every rank must call it.

        On ranks without a wrapper, it also weighs each rank's gradients for a plain mean over all.
        A second call does nothing, and a further `opt.backward` before `zero_grad()` raises.

        Call it after the window's last backward pass. An overflow that it saw skips the step,
        whatever edit follows. It costs two passes over the gradients, where a transform in the
        recipe costs none.

        As in `GradScaler.unscale_`, a scaled fp16 `.grad` is refused. So is
        `update_in_backward=True`, which leaves no gradient. In a pipeline, each copy of a tied
        weight gets the sum of all, and `step()` then uses the copies' mean.
        """
        eagerly(unscale)(self._engine)

    def no_sync(self, enabled: bool = True) -> AbstractContextManager[None]:
        """A context for the forward and backward pass of a micro-batch that is not the last.

        DDP and FSDP2 then keep its gradients local. It also saves a pass over them.
        """
        self._engine.peers.find()
        topology = self._engine.team.topology
        is_single = topology.known and topology.group.size == 1
        if self._engine.table.model is None and not (is_single or topology.wrappers.ddp):
            raise RecipeError(
                "no_sync() needs the wrapped model. Give the optimizer the model itself"
            )
        return backward.no_sync(self._engine) if enabled else nullcontext()

    def run_schedule(
        self, schedule: Any, *args: Any, weight: float | torch.Tensor | None = None, **kwargs: Any
    ) -> Any:
        """Runs `schedule.step(*args, **kwargs)` of a pipeline, as one part of the window.

        The schedule's `loss_fn` must return a loss summed over its items, and `weight` is their
        number in this call. Only the last stage needs it. The loss scale is applied, and the
        schedule's own division of the gradients is turned off.
        """
        return backward.run_schedule(self._engine, schedule, weight, args, kwargs)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Ends the window and updates the weights. It reads `.grad` and leaves it as it was.

        With no weight declared, `.grad` is final. A parameter without a gradient is left out.
        """
        loss = None
        if closure is not None:
            self._engine.refuse_if_swapped("step()")
            with torch.enable_grad():
                loss = closure()
        step = graphs.capture if cuda.is_capturing() else Engine.step
        # The check comes first, to spare a small step a call.
        (eagerly(step) if torch.compiler.is_dynamo_compiling() else step)(self._engine)
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` for hooks and the profiler. With neither in use, skip the wrapper,
        which takes a tenth of a small model's update."""
        wrapped = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            watched = torch_private.is_step_watched(self)
            call = wrapped if watched else func
            if self._engine.team.topology.alone:
                return call(self, *args, **kwargs)
            return eagerly(self._engine.peers.around_step)(call, self, args, kwargs)

        return step

    def flush(self) -> None:
        """Applies what `gw.accumulate` still holds, for a short last window."""
        eagerly(self._engine.flush)()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the window's gradients, frozen parameters' too, and its weights."""
        if self._engine.observers:
            eagerly(grad_scaler.notice_skip)(self._engine, is_clearing=True)
        eagerly(backward.zero_grad)(self._engine, set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Resolves the recipe for more parameters. The group's options act as an override.

        A group of parameters that the recipe has frozen unfreezes them.
        """
        with changes.adding(self._engine, "add_param_group()") as roster:
            if not isinstance(param_group, Mapping):
                raise RecipeError(f"a parameter group is a dict; got {type(param_group).__name__}")
            (source,) = parameters.collect([param_group], len(self._engine.table.parameters))
            self._admit([source])
            roster.add_group(source)

    def _admit(self, new: Sequence[parameters.Source]) -> None:
        added = [parameter for source in new for parameter in source.parameters]
        for observer in self._engine.observers:
            observer.check_parameters([*self._engine.table.parameters, *added])

    def unfreeze(self, on: On, **values: Any) -> None:
        """Trains, from now on and with fresh state, the frozen parameters that `on` selects.

        They join the groups that they would have been in, schedulers and all. With `values`, such
        as `lr=1e-5`, they get groups of their own. A checkpoint remembers the call.

        - A torch scheduler does not know a group that is added after it.
        - An entry of the recipe that selects only frozen parameters is refused when the optimizer
          is built, so give its values here. Only their rule may stay, if the `freeze` comes after
          it.
        - It turns `requires_grad` on. Under DDP that is refused, since DDP would not average the
          gradient.
        - To resume, build the same recipe. Repeat the call before the load only if a value was a
          schedule, or if the checkpoint is a distributed one.
        - A parameter with `requires_grad=False` that no `freeze` selects needs no call: turn the
          flag on.
        """
        with changes.adding(self._engine, "unfreeze()") as roster:
            roster.unfreeze(select(on), values)

    def cool_down(self, steps: int) -> None:
        """Lets all rates fall in a line to 0 over the next `steps` updates.

        Every rank must call it. It ends a preset's run of `steps=None`, or any run whose rates
        are schedules in the recipe. A checkpoint remembers the call, unless it is loaded with
        `hyperparameters=False`.
        """
        changes.cool_down(self._engine, steps)

    def explain(self, *, program: bool = False, ranks: int | None = None) -> str:
        """Which parameters get which transforms, and what a step costs in passes and bytes.

        On several ranks it adds each one's state, matrix work and traffic. `ranks` gives those for
        a planned number of ranks instead, without starting any. `program=True` adds the commands
        that a step runs. Their wording may change.

        - `blocks.{0-11}.fc{1,2}.weight` is every combination of these numbers, and no other name.
        - "Group 1, part 2 of 3": the group's tensors differ in their transforms, passes or types.
        - "Groups {1-40}" differ only in the values marked `<by group>`, which follow on one line
          each.
        - "holding" is the cost of the calls in which `accumulate` only adds to its buffer.
        - "Off the fast path" lists each tensor that is copied on every step or runs in plain torch.
          The passes and bytes leave out those copies, the calls of matrix rules, and the rounds of
          `sparse`.
        """
        if ranks is not None and (type(ranks) is not int or ranks < 1):
            raise RecipeError(f"ranks must be a whole number above 0; got {ranks!r}")
        self._engine.refresh(advance=False)
        store = self._engine.store
        parts: list[str] = [explain.explain(store)]
        if ranks is not None or len(self._engine.team.topology.group.axes) == 1:
            parts.append("\n".join(described(store, ranks)))
        if program:
            parts.append(listing.listing(self._engine))
        return explain.Explanation("\n\n".join(parts))

    def diagnose(self) -> str:
        """What looks wrong in the run so far, a line for each finding. It needs a `gw.monitor()`.

        It names layers whose updates are far too large or too small, vanished gradients, spikes,
        skipped steps, and a clip that is always on. For a healthy run the text is empty.
        """
        if self._rule is not None:
            raise RecipeError("a drop-in has no monitor. Use gw.Optimizer with gw.monitor()")
        return explain.Explanation("\n".join(diagnose(self._engine)))

    def __repr__(self) -> str:
        if self._rule is not None or not hasattr(self, "_engine"):
            # torch's own, without the keys in which gradweld keeps its records.
            lines = super().__repr__().splitlines()
            return "\n".join(line for line in lines if not line.lstrip().startswith(PROGRESS))
        self._engine.outcomes.settle_before_step()
        return summary.summary(self._engine.store, self._engine.progress, type(self).__name__)

    def averaged(self, name: str | None = None) -> AbstractContextManager[None]:
        """A context in which the model holds the averaged weights. It restores the live ones.

        `name` chooses among several averages. The default is the one without a name, or else the
        first in the recipe.

        The live values come back bit for bit. `step()` and `state_dict()` raise inside it. A state
        dict that the model gives inside it keeps the averaged weights. The mean of
        `schedule_free_adamw` counts as the average without a name.
        """
        return averaging.swapped_in(self._engine, name)

    def averaged_state_dict(self, name: str | None = None) -> dict[str, Any]:
        """The model's state dict, with the weights that `averaged(name)` shows."""
        return averaging.model_state(self._engine, name)

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state, in torch's layout. It loads with `weights_only=True`."""
        self._engine.refuse_saving("state_dict()")
        for before in torch_private.hooks(self, "state_dict_pre"):
            before(self)
        if self._engine.window.is_open:
            warnings.warn(
                "state_dict() inside a window: a checkpoint holds neither .grad nor its weight, so "
                "a resumed run must repeat this window's micro-batches",
                stacklevel=2,
            )
        self._engine.refresh(advance=False)
        saved = save(self._engine.store, self._engine.progress)
        for after in torch_private.hooks(self, "state_dict_post"):
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Any], strict: bool = True, *, hyperparameters: bool = True
    ) -> Loaded:
        """Loads a checkpoint of gradweld or of torch.optim, checked in full before any change.

        Parameters are matched by name, or by position if either side has none. `strict=False`
        keeps what applies, and returns what was new or dropped. `hyperparameters=False` keeps
        the recipe's values in place of the saved ones.
        """
        self._engine.refuse_if_swapped("load_state_dict()")
        for before in torch_private.hooks(self, "load_state_dict_pre"):
            state_dict = dict(state_dict)
            state_dict = before(self, state_dict) or state_dict
        loaded = changes.load_checkpoint(self._engine, state_dict, strict, hyperparameters)
        for after in torch_private.hooks(self, "load_state_dict_post"):
            after(self)
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "gradweld": pickling.describe(self._engine)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if isinstance(state.get("_engine"), legacy.Record):
            state["gradweld"] = legacy.describe(state["_engine"])
        if "gradweld" in state:
            state["_engine"] = pickling.restore(state.pop("gradweld"), self._rule)
        # torch's `load_state_dict`, which wrappers call, hands over these two.
        given = {name: state.pop(name) for name in ("state", "param_groups") if name in state}
        super().__setstate__(state)
        for name, value in given.items():
            setattr(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        kind = _PublicName() if type(self) is Optimizer else type(self)
        return object.__new__, (kind,), self.__getstate__()

    def __copy__(self) -> Self:
        """Another handle on the same optimizer, as a shallow copy of torch's is."""
        twin = object.__new__(type(self))
        twin.__setstate__({"defaults": self.defaults, "_engine": self._engine})
        return twin


class _PublicName:
    """Unpickles as `gradweld.Optimizer`, so that a pickle does not depend on this file's name."""

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, ("gradweld:Optimizer",)


def eagerly(function: Callable[..., Result]) -> Callable[..., Result]:
    """Keeps torch.compile out of a function. As a decorator it would import dynamo for all."""
    if torch.compiler.is_dynamo_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function
