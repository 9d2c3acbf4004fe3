"""The Model Context Protocol on standard streams: a server of our own, and a wrapper around someone else's."""
