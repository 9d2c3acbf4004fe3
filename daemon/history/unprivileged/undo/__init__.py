"""Plans an undo by units, and carries it out."""
