"""Every kind of environment, made to step like a plain one."""
