"""Beam search and sampling, as `init`, `step` and `finish` over a pytree."""
