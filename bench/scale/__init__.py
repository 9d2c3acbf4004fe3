"""Many sandboxes, commands and leases through one daemon, and floods against it: python -m bench.scale"""
