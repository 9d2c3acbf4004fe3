"""What a sandbox runs on, if not on the host's own system: an image, and the kit for a microVM or WebAssembly.

Jobs fetch and build them, in `systems/UID` in the state folder. Root only mounts them.
"""
