"""The guards of git's folders, and of what commits have."""
