"""Speed and memory, as ratios to peers that run interleaved in one process."""
