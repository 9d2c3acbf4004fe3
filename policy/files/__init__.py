"""Rules files: reading them, printing them, and their JSON Schema."""
