import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, jax
from t5x_lite.backends import compilation_cache
jax.numpy.ones(2).block_until_ready()
compilation_cache.configure(eval(sys.argv[1]))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x * 3)(1.0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Sets the cache folder as Linux does.")
@pytest.mark.parametrize(
    ("setting", "environment", "used"),
    [
        (True, {}, ["home"]),
        (False, {}, []),
        ("given", {"T5X_LITE_COMPILATION_CACHE": "moved"}, ["given"]),
        (True, {"T5X_LITE_COMPILATION_CACHE": "moved"}, ["moved"]),
        (True, {"T5X_LITE_COMPILATION_CACHE": "off"}, []),
        (True, {"JAX_COMPILATION_CACHE_DIR": "users"}, ["users"]),
        (True, {"JAX_ENABLE_COMPILATION_CACHE": "false"}, []),
    ],
)
def test_programs_are_kept_where_the_user_wants(tmp_path, setting, environment, used):
    defaults = {"XDG_CACHE_HOME": str(tmp_path / "home"), "T5X_LITE_COMPILATION_CACHE": ""}
    command = [sys.executable, "-c", PROGRAM, repr(setting)]
    subprocess.run(command, env=os.environ | defaults | environment, cwd=tmp_path, check=True)
    assert [folder.name for folder in tmp_path.iterdir() if any(folder.rglob("jit*"))] == used
