"""The rules on the logits, one in each module. `base.py` has their interface."""
