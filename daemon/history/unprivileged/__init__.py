"""Runs only with the caller's rights: in a sandbox's `keeper`, or in a child that starts in `jobs`."""
