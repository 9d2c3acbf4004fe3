"""From an intent to a lease, and to its end. Nothing here touches the kernel or owns a descriptor."""
