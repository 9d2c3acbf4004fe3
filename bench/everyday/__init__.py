"""Do a developer's everyday commands give the same result in a sandbox? docs/everyday.md has the method."""
