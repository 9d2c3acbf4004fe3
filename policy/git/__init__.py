"""What a repository's settings mean: their syntax, which of them run nothing, and where they hold logins."""
