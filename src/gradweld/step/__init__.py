"""The optimizer: windows, counters, state and checkpoints around a launch."""
