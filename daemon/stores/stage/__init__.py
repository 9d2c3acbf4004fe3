"""Staged work: a sandbox changes an overlay of its workspace, and the host only when the caller applies it.

All of it blocks, and so runs in threads of its own. Comparing and exporting run in a child: see `unprivileged/`.
"""
