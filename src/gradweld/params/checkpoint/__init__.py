"""Saving and loading: state dicts, and pickles of whole optimizers."""
