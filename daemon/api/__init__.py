"""The daemon's socket: the varlink server, and its methods."""
