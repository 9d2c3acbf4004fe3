"""The intentcage command."""
