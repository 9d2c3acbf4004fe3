"""The guards for git folders and for committed files."""
