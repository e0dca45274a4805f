"""Subclasses of the trainers' own classes, for training loops that are not yours.

    from gradweld.integrations.transformers import Trainer
    from gradweld.integrations.accelerate import Accelerator
    from gradweld.integrations.lightning import LightningModule

Each module imports its trainer, so this one imports none of them.
"""

__all__: list[str] = []
