"""Thin typed wrappers over system calls. They carry the kernel's names, raise OSError and hold no policy."""
