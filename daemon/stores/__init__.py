"""What a daemon keeps in its state folder for its callers. storage.py has them all."""
