"""`gw.verify`: checking, on the user's own loop, that the split does not change the update."""

from gradweld.tools.verification.verdict import Verification, verify

__all__ = ["Verification", "verify"]
