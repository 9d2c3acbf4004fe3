"""What sandboxes download and compile, kept from one to the next of a user and a workspace."""
