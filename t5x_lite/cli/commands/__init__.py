"""The commands of t5x-lite. To add one, write a module here and put its name in `NAMES`.

A module has `SUMMARY`, `USAGE`, `add_arguments(parser)` and `run(args)`. `--help` imports them all,
so none may import JAX or NumPy at its top.
"""

NAMES = (
    "predict",
    "score",
    "rank",
    "translate",
    "transcribe",
    "serve",
    "export",
    "info",
)
