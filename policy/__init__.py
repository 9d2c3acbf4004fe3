"""Rules, intents, leases and decide(). Pure: no I/O and no clock."""
