"""The decision log's format: its records, their hash chain, and their words for people."""
