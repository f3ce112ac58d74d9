"""What runs on each call: dispatch and guards, devices, caches, and the executor."""
