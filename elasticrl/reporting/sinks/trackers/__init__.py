"""wandb and TensorBoard. Each client runs in a process of its own, where it can harm nothing.

`sink` decides what goes to which run, `relay` carries it to a `worker` process, and `clients`
are what the worker calls.
"""
