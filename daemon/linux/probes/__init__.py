"""Tries the kernel's features, at a daemon's start and for `intentcage doctor`."""
