"""The cores, the memory and the GPUs that a process may use."""
