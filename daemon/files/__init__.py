"""Reaching, copying and looking at a caller's files, for sandboxes, stages and the history."""
