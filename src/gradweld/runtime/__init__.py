"""Builds a step program in `program`, and runs it in `execute`."""
