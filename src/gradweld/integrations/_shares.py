"""What share of its window a micro-batch's loss has, going by the evidence of its graph.

Counts stay on their device, so every choice between them is a `where`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradweld.integrations._loss_graph import Reader, Term, divided, root

# The places in a vector of counts. The second has the labels with the other shift, or without it.
LABELS, OTHER_LABELS, ROWS = range(3)


class Items(NamedTuple):
    """A micro-batch, as it was fetched."""

    counts: Tensor
    rows: int
    has_label_per_row: bool


class Stock(NamedTuple):
    """What the stock Trainer takes the loss for."""

    # The micro-batches in this window, and in a full one.
    size: int
    full_size: int
    # Whether it takes the loss for a share of the window. If not, it has divided it by `size`.
    expects_share: bool
    # Its `num_items_in_batch`, and the number of ranks whose items that counts.
    items: Tensor | None
    counted_ranks: int
    ranks: int


class Share(NamedTuple):
    """`factor` times the loss is a mean over this `portion` of the window's items."""

    portion: Tensor | float
    factor: Tensor | float


def as_in_stock(size: int) -> Share:
    return Share(1 / size, float(size))


def share_of(loss: Tensor, items: Items, totals: Tensor, stock: Stock) -> Share:
    """The big batch's, if the graph shows what the loss is over. Otherwise the stock Trainer's."""
    fallback = as_in_stock(stock.size)
    if stock.expects_share:
        node, reader = root(loss), Reader(items.rows, (stock.size, stock.full_size))
    else:
        node, reader = divided(root(loss), stock.size), Reader(items.rows, ())
    terms = list(reader.terms(node))
    known = [term for term in terms if term.kind != "unknown"]
    # A hidden term may be a share, and would shrink with the others.
    if not known or (stock.expects_share and len(known) < len(terms)):
        return fallback
    if (scale := _scale(known, stock)) is None:
        return fallback
    factor = 1 / scale if stock.expects_share else stock.size / scale
    if all(term.kind == "sum" for term in terms):
        return Share(fallback.portion, factor * stock.size * stock.ranks)

    lead = max(known, key=lambda term: term.factor)
    portions = items.counts / totals.where(totals > 0, 1.0)
    is_mean, portion = _portion(lead, items, portions, stock)
    for term in known if stock.expects_share else ():
        is_mean = is_mean & _portion(term, items, portions, stock)[0]
    otherwise = torch.full_like(portion, stock.size)
    if len(terms) == 1 and stock.expects_share:
        # DDP's mean over the ranks must be undone, which a subclass easily forgets.
        is_counted = _equal(lead.items, stock.items, portion) & (lead.kind == "ratio")
        otherwise = otherwise.where(~is_counted, stock.size * stock.counted_ranks / scale)
    return Share(portion.where(is_mean, fallback.portion), otherwise.where(~is_mean, factor))


def _scale(terms: list[Term], stock: Stock) -> float | None:
    """The factor that Trainer has put on the loss. None if other code has put on one of its own."""
    factors = [term.factor for term in terms]
    for scale in (1, stock.counted_ranks) if stock.expects_share else (1,):
        # Half of one mean and half of another may also be their sum, divided by a window of two.
        may_be_share = stock.expects_share and math.isclose(max(factors) * stock.full_size, scale)
        is_mixture = math.isclose(sum(factors), scale) and not may_be_share
        if math.isclose(max(factors), scale) or is_mixture:
            return scale
    return None


def _portion(term: Term, items: Items, portions: Tensor, stock: Stock) -> tuple[Tensor, Tensor]:
    """Whether the term is a mean over this micro-batch, and that batch's portion of the items."""
    rows, size = items.rows, term.size or 0
    # A preference loss has one item for two rows.
    is_over_rows = size > 0 and rows > 0 and (size % rows == 0 or 2 * size == rows)
    portion = portions[ROWS] if is_over_rows else torch.full_like(portions[ROWS], 1 / stock.size)
    is_mean = torch.full_like(portion, term.kind == "mean", dtype=torch.bool)
    # One class for each row is no count of longer labels, even if the numbers happen to agree.
    is_row_class = term.positions == rows and not items.has_label_per_row
    # Where counts agree, the later one wins.
    for place in () if is_row_class else (ROWS, OTHER_LABELS, LABELS):
        fits = _equal(term.items, items.counts[place], portion)
        is_mean, portion = is_mean | fits, portions[place].where(fits, portion)
    if term.kind == "ratio" and stock.expects_share:
        is_mean = is_mean & ~_equal(term.items, stock.items, portion)
    return is_mean, portion


def _equal(count: Tensor | int | None, other: Tensor | None, like: Tensor) -> Tensor:
    if count is None or other is None:
        return torch.zeros_like(like, dtype=torch.bool)
    if not isinstance(count, Tensor):
        return other.to(like.device) == count
    # A count in a narrow type has been rounded.
    count = count.detach().to(like.device)
    return count == other.to(like.device, count.dtype if count.is_floating_point() else None)
