"""Rules that work on whole matrices. They are written as docs/guides/transforms.md describes."""
