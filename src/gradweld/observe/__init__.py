"""Showing what an optimizer does: `explain()`, the monitor and its plot."""
