"""What runs a command as WebAssembly. It is copied into a kit, with wasmtime."""
