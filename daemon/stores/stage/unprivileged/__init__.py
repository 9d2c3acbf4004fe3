"""Compares and exports staged work. It runs only in a child with the caller's rights, which starts in `jobs`."""
