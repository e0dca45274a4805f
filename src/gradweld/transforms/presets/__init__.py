"""Recipes that follow from a model's structure. `gradweld.presets` exports them."""
