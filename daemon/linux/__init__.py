"""The Backend for Linux: namespaces, seccomp, Landlock, mounts and cgroups. It owns every descriptor of a sandbox."""
