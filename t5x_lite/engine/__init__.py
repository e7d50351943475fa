"""Runs requests of any length together, refilling each slot as it comes free."""
