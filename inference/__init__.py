"""Reads a command line for the intents that it needs, in a child of a controller or in a job of the daemon."""
