"""What `gw.monitor()` records of each step, and its history."""
