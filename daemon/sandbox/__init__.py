"""One sandbox's life: its commands, its limits, and the Backend that it runs on."""
