"""Launching: binding plans to real tensors and running them."""
