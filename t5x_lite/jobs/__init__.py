"""The gin-configured train, eval and infer jobs. `launch` runs one."""
