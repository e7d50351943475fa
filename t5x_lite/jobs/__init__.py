"""The gin-configured train, eval and infer jobs. `launch` runs one.

Each checks its settings, then surveys its data, and only then reads weights or compiles.
"""
