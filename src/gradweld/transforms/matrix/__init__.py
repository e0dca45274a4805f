"""Rules that work on whole matrices. They use only what docs/matrix-rules.md gives to users."""
