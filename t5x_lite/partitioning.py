"""The names that gin files bind as `partitioning.NAME`."""

from t5x_lite.jobs.configs import PjitPartitioner, standard_logical_axis_rules

__all__ = ["PjitPartitioner", "standard_logical_axis_rules"]
