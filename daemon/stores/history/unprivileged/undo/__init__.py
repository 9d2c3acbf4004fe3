"""Plans an undo and carries it out. A repository or a database is restored as a unit."""
