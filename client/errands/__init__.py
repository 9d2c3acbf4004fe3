"""What a client does for a sandbox, with keys and logins that no daemon can use."""
