"""The commands by which a person gives or takes back their word."""
