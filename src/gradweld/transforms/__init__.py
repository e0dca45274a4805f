"""The built-in transforms. All of the arithmetic of an update is in this folder."""
