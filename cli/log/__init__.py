"""intentcage log and its subcommands."""
