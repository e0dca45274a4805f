"""The start of an optimizer's constructor, where a rank may fail before it knows the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.interop.distributed.topology import Topology
from gradweld.interop.distributed.wrappers import Wrappers
from gradweld.recipe import parameters
from gradweld.recipe.parameters import Source


def begin(model: Any, group: Any, stages: Any) -> tuple[list[Source], Topology]:
    """Reads the parameters and finds the ranks. `Topology.all_or_none` must come next."""
    module = model if isinstance(model, torch.nn.Module) else None
    with before_ranks(model, group, stages) as listed:
        Wrappers.find(module).reshard()
        sources = parameters.collect(listed)
        tensors = [parameter.tensor for source in sources for parameter in source.parameters]
        return sources, Topology.find(module, tensors, group, stages)


@contextmanager
def before_ranks(model: Any, group: Any, stages: Any) -> Iterator[Any]:
    """On an error, tells whichever ranks can be found from what is usable of the arguments.

    Gives `model` with lists in place of its iterators, whose tensors can then be seen again.
    """
    try:
        if isinstance(model, Iterator):
            items, model = model, []
            model.extend(items)
        _list_groups(model)
        yield model
    except BaseException as error:
        module = model if isinstance(model, torch.nn.Module) else None
        # A wrong `group` is left out, since the model's wrappers may name the same ranks.
        tensors = list(_tensors_in(model))
        for given in (group, None):
            with suppress(RecipeError):
                Topology.find(module, tensors, given, stages).tell(error)
                break
        raise


def _list_groups(model: Any) -> None:
    if not isinstance(model, list | tuple):
        return
    for entry in model:
        if isinstance(entry, dict) and isinstance(entry.get("params"), Iterator):
            entry["params"] = list(entry["params"])


def _tensors_in(thing: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    """The deepest that a tensor lies is in a pair, in the list of a group, in a list."""
    if isinstance(thing, torch.Tensor):
        yield thing
    elif isinstance(thing, torch.nn.Module):
        yield from thing.parameters()
    elif depth and isinstance(thing, Iterable) and not isinstance(thing, str):
        # The error that is on its way says more than one of a faulty iterator would.
        with suppress(Exception):
            for part in thing.values() if isinstance(thing, Mapping) else thing:
                yield from _tensors_in(part, depth - 1)
