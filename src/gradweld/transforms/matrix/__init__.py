"""Rules that work on whole matrices. They are written as docs/matrix-rules.md describes."""
