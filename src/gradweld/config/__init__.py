"""Recipes from data. Every name is looked up in a table, and nothing is imported or evaluated."""

from gradweld.config.entries import from_config

__all__ = ["from_config"]
