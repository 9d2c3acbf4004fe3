"""Images, and the kinds of isolation, on the command line."""
