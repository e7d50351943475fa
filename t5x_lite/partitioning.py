"""The name that gin files bind as `partitioning.PjitPartitioner`."""

from t5x_lite.jobs.configs import PjitPartitioner

__all__ = ["PjitPartitioner"]
