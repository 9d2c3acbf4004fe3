"""Replays an agent's recorded runs under bubblewrap and under intentcage. bench/README.md has the method."""
