"""What bounds a sandbox: its time, its memory and processors, and the disk that it fills."""
