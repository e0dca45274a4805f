"""Recipes: declaring transforms, and resolving them against a model."""
