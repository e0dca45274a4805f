"""Replays trajectories recorded from other systems: `python -m tests.replay DIR`."""
