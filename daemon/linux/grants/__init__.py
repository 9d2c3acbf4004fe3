"""What a lease is in the kernel, and how it is taken back."""
