"""gradweld: the update step of PyTorch training as one fused, declared recipe."""

from gradweld import compat, linalg, ops, optim, posthoc, presets, schedules
from gradweld.compiler.trace.value import Value
from gradweld.config import from_config
from gradweld.engine.monitor.stats import Stats
from gradweld.engine.pickles import legacy as _legacy
from gradweld.engine.report import Report
from gradweld.errors import CheckpointError, NonFiniteError, RecipeError
from gradweld.optimizer import Optimizer
from gradweld.params.settings import DynamicScale
from gradweld.recipe.directives import freeze, override
from gradweld.recipe.selectors import matrices, restored, select, vectors
from gradweld.recipe.stages import constraint, gradient, rule, skip, update
from gradweld.recipe.state import State
from gradweld.tools.plot import plot
from gradweld.tools.verification import Verification, verify
from gradweld.transforms.accumulate import accumulate
from gradweld.transforms.adafactor import adafactor
from gradweld.transforms.average import ema, power_ema
from gradweld.transforms.constraints import clamp, max_norm, standardize
from gradweld.transforms.fast_weights import fast_weights
from gradweld.transforms.gradient import (
    adaptive_clip,
    centralize,
    clip_norm,
    clip_value,
    gradient_ema,
    l2,
    scale_grad,
)
from gradweld.transforms.graft import graft
from gradweld.transforms.matrix.dion2 import dion2
from gradweld.transforms.matrix.galore import galore
from gradweld.transforms.matrix.muon import muon
from gradweld.transforms.matrix.polora import polora
from gradweld.transforms.matrix.shampoo import shampoo
from gradweld.transforms.matrix.soap import soap
from gradweld.transforms.matrix.whitening import whitened
from gradweld.transforms.modern import ademamix, lamb, lars, lion, schedule_free_adamw
from gradweld.transforms.monitor import monitor
from gradweld.transforms.prodigy import prodigy
from gradweld.transforms.relative import relative
from gradweld.transforms.rows import lazy, rowwise_adagrad
from gradweld.transforms.rules import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamw,
    asgd,
    nadam,
    radam,
    rmsprop,
    rprop,
    sgd,
)
from gradweld.transforms.sparse import sparse
from gradweld.transforms.sparse_adam import sparse_adam
from gradweld.transforms.spikes import clip_history, skip_spikes
from gradweld.transforms.torch_optimizer import torch_optimizer
from gradweld.transforms.updates import cautious, hyperball, lookahead
from gradweld.transforms.view import view

__version__ = "0.1.0"

_legacy.install()

__all__ = [
    "CheckpointError",
    "DynamicScale",
    "NonFiniteError",
    "Optimizer",
    "RecipeError",
    "Report",
    "State",
    "Stats",
    "Value",
    "Verification",
    "accumulate",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adaptive_clip",
    "ademamix",
    "asgd",
    "cautious",
    "centralize",
    "clamp",
    "clip_history",
    "clip_norm",
    "clip_value",
    "compat",
    "constraint",
    "dion2",
    "ema",
    "fast_weights",
    "freeze",
    "from_config",
    "galore",
    "gradient",
    "gradient_ema",
    "graft",
    "hyperball",
    "l2",
    "lamb",
    "lars",
    "lazy",
    "linalg",
    "lion",
    "lookahead",
    "matrices",
    "max_norm",
    "monitor",
    "muon",
    "nadam",
    "ops",
    "optim",
    "override",
    "plot",
    "polora",
    "posthoc",
    "power_ema",
    "presets",
    "prodigy",
    "radam",
    "relative",
    "restored",
    "rmsprop",
    "rowwise_adagrad",
    "rprop",
    "rule",
    "scale_grad",
    "schedule_free_adamw",
    "schedules",
    "select",
    "sgd",
    "shampoo",
    "skip",
    "skip_spikes",
    "soap",
    "sparse",
    "sparse_adam",
    "standardize",
    "torch_optimizer",
    "update",
    "vectors",
    "verify",
    "view",
    "whitened",
]
