"""Groups of processes that can be listed, limited, frozen and killed, with cgroups or without."""
