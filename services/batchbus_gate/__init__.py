"""The gate: relays a Unix socket to the bus, naming each caller from the kernel's peer credentials."""
