"""The relay: one unprivileged process for each sandbox that uses the network. It speaks DNS, TCP, TLS and HTTP."""
