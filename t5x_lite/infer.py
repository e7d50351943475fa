"""`python -m t5x_lite.infer`."""

import sys

from t5x_lite.jobs import launch

# Gin files bind the job through this module. It is imported late, as it brings TensorFlow.
__getattr__ = launch.job_attribute("infer")

if __name__ == "__main__":
    sys.exit(launch.main("infer"))
