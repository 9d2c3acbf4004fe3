"""Runs only with the caller's rights: in a sandbox's `keeper`, or in a child process that runs one of `jobs`."""
