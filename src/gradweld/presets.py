"""Complete recipes for kinds of model. Their numbers may be retuned in a later release."""

from gradweld.transforms.presets import trained
from gradweld.transforms.presets.finetune import finetune
from gradweld.transforms.presets.recipes import pretrain, transformer

__all__ = ["finetune", "pretrain", "transformer"]

# A pickled recipe finds it under this name.
_refuse_trained = trained.refuse_trained
