"""Measures t5x_lite beside other ways to run T5. docs/performance.md has the method."""
