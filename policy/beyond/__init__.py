"""What a sandbox may get of the rest of the machine, and of its user's forge."""
