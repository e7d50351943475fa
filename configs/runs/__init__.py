"""One gin file for each kind of run."""
