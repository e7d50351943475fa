"""Gin files for the jobs."""
