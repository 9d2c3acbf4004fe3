"""The tracer keeps a signal from failing a trapped call that the bare kernel would never interrupt.

A signal can cut a call short before the broker has received it, and the call then gives EINTR. So a process of its own
traces all of a sandbox's commands, sees each signal before its handler runs, and has such a call restarted. A kernel
that does that itself needs no tracer.
"""
