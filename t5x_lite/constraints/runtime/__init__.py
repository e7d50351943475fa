"""Follows a compiled constraint, token by token."""
