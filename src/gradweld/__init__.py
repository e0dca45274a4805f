"""gradweld: the update step of PyTorch training as one fused, declared recipe."""

from gradweld import ops, schedules
from gradweld.errors import CheckpointError, NonFiniteError, RecipeError
from gradweld.optimizer import Optimizer
from gradweld.recipe.directives import freeze, override
from gradweld.recipe.selectors import matrices, restored, select, vectors
from gradweld.recipe.stages import constraint, gradient, rule
from gradweld.step.progress import Report
from gradweld.step.settings import DynamicScale
from gradweld.trace.value import Value
from gradweld.transforms.average import ema
from gradweld.transforms.gradient import clip_norm, clip_value, scale_grad
from gradweld.transforms.rules import adam, adamw, sgd

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "DynamicScale",
    "NonFiniteError",
    "Optimizer",
    "RecipeError",
    "Report",
    "Value",
    "adam",
    "adamw",
    "clip_norm",
    "clip_value",
    "constraint",
    "ema",
    "freeze",
    "gradient",
    "matrices",
    "ops",
    "override",
    "restored",
    "rule",
    "scale_grad",
    "schedules",
    "select",
    "sgd",
    "vectors",
]
