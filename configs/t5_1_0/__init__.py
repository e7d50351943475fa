"""The sizes of T5 1.0."""
