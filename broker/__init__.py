"""The broker: one unprivileged process for each sandbox, which answers its commands' trapped calls.

A trapped call goes from `traps` (the table) through `loop` to a handler, which uses `resolve` and then `permit`.
"""
