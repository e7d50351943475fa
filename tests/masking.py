"""Computes a grammar's whole mask at every step, which is what checking proposals must equal."""

import contextlib
from unittest import mock

from t5x_lite.search.processors import grammar_runs


@contextlib.contextmanager
def masking_first():
    def mask_all(run, *arguments):
        for lane in run.cursors:
            arguments[-1][lane] = run.mask(lane)

    with mock.patch.multiple(grammar_runs._Run, review_samples=mask_all, review_beams=mask_all):
        yield
