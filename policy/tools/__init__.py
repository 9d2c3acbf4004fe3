"""Tools for those who write rules: lint, explain, learn and replay."""
