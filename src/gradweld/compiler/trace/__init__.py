"""Tracing: running a transform on symbolic values to get its IR."""
