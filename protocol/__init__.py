"""The messages on the daemon's socket and their framing. No I/O."""
