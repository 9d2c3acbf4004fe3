"""Do a developer's everyday commands give the same result in a sandbox? bench/README.md has the method."""
