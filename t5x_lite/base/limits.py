"""Limits that the options state and the compiled programs rely on."""

MAX_BEAMS = 1024
MAX_TOP_LOG_PROBS = 20
MAX_BIASES, MAX_BIAS_IDS = 8192, 64
MAX_STOPS = 16
MAX_STOP_BYTES = 64
PRECISIONS = ("float32", "bfloat16", "float16", "int8")
