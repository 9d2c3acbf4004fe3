"""The jobs that fetch images and build kits, with the caller's rights."""
