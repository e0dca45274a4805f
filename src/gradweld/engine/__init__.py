"""The order of a step, the window of backward passes before it, and what observes it."""
