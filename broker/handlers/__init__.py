"""What the broker does for each trapped call, one module for each family of calls."""
