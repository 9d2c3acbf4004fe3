"""What runs a command in a microVM: `runner` in the sandbox, and `guest` in the VM. Both are copied into a kit."""
