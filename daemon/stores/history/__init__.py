"""The history: what leases changed in host trees, with the earlier state, so that it can be undone.

The daemon only opens a user's folder. All that reads or writes in it is in `unprivileged/`, and runs as that user.
"""
