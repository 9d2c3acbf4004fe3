"""Reads a workspace's repositories and the caller's git settings. Only jobs and the keeper load it."""
