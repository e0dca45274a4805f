"""Complete recipes for kinds of model. Their numbers may be retuned in a later release."""

from gradweld.transforms.presets.recipes import transformer

__all__ = ["transformer"]
