"""`python -m t5x_lite.train`."""

import sys

from t5x_lite.jobs import launch

# Gin files bind the job through this module. It is imported late, as it brings TensorFlow.
__getattr__ = launch.job_attribute("train")

if __name__ == "__main__":
    sys.exit(launch.main("train"))
