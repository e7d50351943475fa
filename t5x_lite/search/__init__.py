"""Beam search and sampling, as pure functions over a state with one row for each request."""
