"""What works on a finished optimizer: `gw.plot`, `gw.verify` and `python -m gradweld`."""
