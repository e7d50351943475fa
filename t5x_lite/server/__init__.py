"""`t5x-lite serve`: a predictor behind HTTP."""
