"""What every other package shares. Nothing here imports JAX."""
