"""The sizes of T5 1.1 and Flan-T5."""
