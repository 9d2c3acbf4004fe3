"""Calls on sockets."""
