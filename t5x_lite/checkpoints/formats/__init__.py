"""The files of Hugging Face, T5X and t5x_lite checkpoints."""
