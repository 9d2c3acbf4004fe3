"""Replays an agent's recorded runs under bubblewrap and under intentcage. docs/recorded.md has the method."""
