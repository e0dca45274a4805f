"""Finding a model's parameters, with all their names and without wrapper segments."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from gradweld.compiler.ir import noise
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.torch_private import WRAPPER_SEGMENTS

REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(eq=False)
class Parameter:
    """One tensor to train. A tied weight is one `Parameter` with several names."""

    tensor: torch.Tensor
    # The first of `names`, or "#3" for the fourth parameter of an optimizer without names.
    name: str
    names: list[str] = field(default_factory=list)
    owners: list[type] = field(default_factory=list)
    # The names of its copies on other pipeline stages.
    aliases: list[str] = field(default_factory=list)
    # While it is frozen, the options of the torch-style group that it came in. Afterwards, those
    # of the call that unfroze it.
    options: dict[str, Any] | None = None
    # The recipe freezes it, but it has been unfrozen since, in a way that a load can repeat.
    released: bool = False

    @property
    def all_names(self) -> list[str]:
        return self.names + self.aliases

    @property
    def is_constant(self) -> bool:
        """Whether it is taken never to be trained, as a quantised weight or a table of phases."""
        return not (self.tensor.requires_grad or self.tensor.dtype.is_floating_point)

    @property
    def is_stack(self) -> bool:
        return is_stack(self.tensor.ndim, any(map(is_convolution, self.owners)))

    def identity(self, seed: int) -> int:
        """Seeds its noise, alike on every copy of a tied weight."""
        return noise.identity(seed, min(self.all_names, default=self.name))


@dataclass
class Source:
    """A torch-style group: parameters, and the options that were given with them."""

    parameters: list[Parameter]
    options: dict[str, Any]
    # The caller's dict, if there was one, and its names and tensors with any repeats.
    group: dict[str, Any] | None = None
    listed: list[tuple[str | None, torch.Tensor]] | None = None


class ModelGroups(list[dict[str, Any]]):
    """Torch-style groups of a model's parameters, which get their names and classes from it."""

    def __init__(self, model: nn.Module, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups)
        self.model = model


def module_of(model: Any) -> nn.Module | None:
    if isinstance(model, ModelGroups):
        return model.model
    return model if isinstance(model, nn.Module) else None


def collect(model: Any, first_number: int = 0) -> list[Source]:
    """Reads a module, a mapping, (name, tensor) pairs, tensors, or torch-style groups."""
    groups: list[tuple[Iterable[_Entry], Source]]
    if isinstance(model, nn.Module):
        groups = [(_in_module(model, ""), Source([], {}))]
    elif isinstance(model, ModelGroups):
        found, owned = list(_in_module(model.model, "")), [set(each["params"]) for each in model]
        pairs = zip(owned, map(_read_group, model), strict=True)
        groups = [([e for e in found if e[1] in own], Source([], s.options)) for own, s in pairs]
    else:
        items: list[Any] = list(model.items()) if isinstance(model, Mapping) else _ordered(model)
        if items and all(isinstance(item, Mapping) for item in items):
            given = list(map(_read_group, items))
        else:
            given = [Source([], {}, listed=_read_tensors(items))]
        cleaned = iter(clean([name for each in given for name, _ in each.listed or () if name]))
        groups = [
            ([(name and next(cleaned), tensor, None) for name, tensor in each.listed or ()], each)
            for each in given
        ]

    seen: dict[int, tuple[Parameter, Source]] = {}
    for entries, source in groups:
        for name, tensor, owner in entries:
            if id(tensor) not in seen:
                parameter = Parameter(tensor, name or f"#{first_number + len(seen)}")
                seen[id(tensor)] = parameter, source
                source.parameters.append(parameter)
            parameter, home = seen[id(tensor)]
            if home is not source:
                raise RecipeError(f"{parameter.name} appears in more than one parameter group")
            parameter.names += [name] if name and name not in parameter.names else []
            parameter.owners += [owner] if owner else []
    return [source for _, source in groups]


def is_stack(ndim: int, in_convolution: bool) -> bool:
    """Whether a tensor is taken for several matrices, such as experts, unless the recipe says."""
    return ndim == 3 and not in_convolution


def is_convolution(owner: type) -> bool:
    return torch_private.is_convolution(owner)


def check_names(parameters: Sequence[Parameter]) -> None:
    if len({bool(parameter.names) for parameter in parameters}) > 1:
        raise RecipeError("some parameters have names and some do not. Name all of them, or none")
    taken: set[str] = set()
    for parameter in parameters:
        if not taken.isdisjoint(parameter.names):
            clash = taken.intersection(parameter.names)
            raise RecipeError(
                f"two parameters are both named {clash.pop()!r}. To train several modules, "
                "pass torch.nn.ModuleDict({...})"
            )
        taken.update(parameter.names)


def clean(names: Sequence[str]) -> list[str]:
    """Drops wrapper segments from names that came without their module."""
    paths = [[s for s in name.split(".") if s not in WRAPPER_SEGMENTS] for name in names]
    # Only DDP puts "module." before every name.
    replicated = all(len(path) > 1 and path[0] == "module" for path in paths)
    return [".".join(path[replicated:]) for path in paths]


def find(module: nn.Module, name: str) -> torch.Tensor | None:
    """The parameter that `collect` would give this name now, if there is one."""
    head, _, rest = name.partition(".")
    own, children = torch_private.own_parameters(module), torch_private.children(module)
    if not rest and head in own:
        return own[head]
    if rest and (child := children.get(head)) is not None:
        if not isinstance(module, REPLICATORS):
            return find(child, rest)
    for key, inner in children.items():
        if inner is not None and (key in WRAPPER_SEGMENTS or isinstance(module, REPLICATORS)):
            return find(inner, name)
    return None


_Entry = tuple[str | None, torch.Tensor, type | None]


def _in_module(module: nn.Module, prefix: str) -> Iterator[_Entry]:
    for name, tensor in torch_private.own_parameters(module).items():
        if tensor is not None:
            yield prefix + name, tensor, type(module)
    for name, child in torch_private.children(module).items():
        if child is None:
            continue
        if name == "parametrizations":
            # weight_norm and its kin move a layer's own weight into a container.
            yield from ((n, t, type(module)) for n, t, _ in _in_module(child, f"{prefix}{name}."))
        else:
            wrapper = name in WRAPPER_SEGMENTS or isinstance(module, REPLICATORS)
            yield from _in_module(child, prefix if wrapper else f"{prefix}{name}.")


def _ordered(items: Any) -> list[Any]:
    if isinstance(items, torch.Tensor | str | set | frozenset) or not isinstance(items, Iterable):
        raise RecipeError(
            "expected a module, a mapping of names to parameters, or an ordered collection of "
            f"parameters or groups; got {type(items).__name__}"
        )
    return list(items)


def _read_group(group: Mapping[str, Any]) -> Source:
    options = dict(group)
    if "params" not in options:
        raise RecipeError('a parameter group needs the key "params"')
    params = options.pop("params")
    items = [params] if isinstance(params, torch.Tensor) else _ordered(params)
    if isinstance(params, Iterator) and isinstance(group, dict):
        # After an error, the caller may mend the dict and pass it again.
        group["params"] = items
    if "param_names" in options:
        items = list(zip(options.pop("param_names"), items, strict=True))
    return Source([], options, group if isinstance(group, dict) else None, _read_tensors(items))


def _read_tensors(items: Iterable[Any]) -> list[tuple[str | None, torch.Tensor]]:
    entries = []
    for item in items:
        name, tensor = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        if not isinstance(tensor, torch.Tensor) or not (name is None or isinstance(name, str)):
            raise RecipeError(f"only tensors can be trained; got {type(tensor).__name__}")
        entries.append((name or None, tensor))
    return entries


class Buffer(NamedTuple):
    """Where a module keeps a buffer. The tensor there may be replaced at any time."""

    name: str
    owner: nn.Module
    key: str

    @property
    def tensor(self) -> torch.Tensor:
        # `getattr` would first fail to find a plain attribute, which takes most of its time.
        return self.owner.__getattr__(self.key)  # type: ignore[return-value]

    def parameter(self) -> Parameter:
        """For selectors."""
        return Parameter(self.tensor, self.name, [self.name], [type(self.owner)])


def buffers(model: nn.Module) -> list[Buffer]:
    """Those in the model's state dict. The others are caches, which a module derives itself."""
    found: dict[int, Buffer] = {}
    for prefix, module in _named_modules(model, ""):
        for key, tensor in module.named_buffers(recurse=False):
            if not nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided:
                found.setdefault(id(tensor), Buffer(prefix + key, module, key))
    saved = set(map(id, model.state_dict(keep_vars=True).values())) if found else set()
    return [buffer for identity, buffer in found.items() if identity in saved]


def _named_modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in module.named_children():
        wrapper = name in WRAPPER_SEGMENTS or isinstance(module, REPLICATORS)
        yield from _named_modules(child, prefix if wrapper else f"{prefix}{name}.")


class Attributes:
    """Notices that a module has been given other parameters or submodules."""

    def __init__(self, model: nn.Module) -> None:
        self._seen = [
            (module, key, value)
            for module in model.modules()
            for key, value in (*module.named_children(), *module.named_parameters(recurse=False))
        ]

    def changed(self) -> bool:
        try:
            return any(module.__getattr__(key) is not value for module, key, value in self._seen)
        except AttributeError:
            return True
