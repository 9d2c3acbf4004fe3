"""The privileged supervisor: it serves the socket, builds sandboxes, grants and ends leases, and writes the log."""
