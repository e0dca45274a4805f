"""Complete recipes for kinds of model. Their numbers may be retuned in a later release."""

from gradweld.transforms.presets import trained
from gradweld.transforms.presets.finetune import finetune
from gradweld.transforms.presets.pretrain import pretrain

__all__ = ["finetune", "pretrain", "transformer"]

# A pickled recipe finds it under this name.
_refuse_trained = trained.refuse_trained

# A stack of blocks that mix a sequence needs nothing of its own.
transformer = pretrain
