"""What `scripts/check-gpu` runs."""
