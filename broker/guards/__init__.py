"""Checks beyond path and lease: on a file's content, or on the calling program. guard.py defines the interface."""
