"""What a sandbox sees: the system's folders, the caller's trees, and the ids that they are shown with."""
