"""intentcage rules and its subcommands."""
