"""The person at the terminal: a command's streams and signals, and questions."""
