import os
import subprocess
import sys
import time
import zlib

import pytest

from t5x_lite.backends import cache_upkeep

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


def test_an_entry_that_was_cut_off_is_replaced(tmp_path):
    command = [sys.executable, "-W", "error::UserWarning", "-c", PROGRAM, repr(str(tmp_path))]
    subprocess.run(command, check=True)
    (entry,) = tmp_path.glob("jit*")
    cache_upkeep.tidy(tmp_path)
    half = entry.stat().st_size // 2
    os.truncate(entry, half)
    subprocess.run(command, check=True)
    cache_upkeep.tidy(tmp_path)
    assert entry.stat().st_size > half


def test_the_least_recently_used_go_and_an_entry_is_read_once(tmp_path, monkeypatch):
    content = zlib.compress(b"program")
    entries = [tmp_path / f"jit_f-{index:064x}-cache" for index in range(4)]
    for entry, used in zip(entries, [40, 10, 30, 20], strict=True):
        entry.write_bytes(content)
        os.utime(entry, (used, 0))
    (tmp_path / "users-cache").write_text("not ours" * 100)
    monkeypatch.setattr(cache_upkeep, "MAX_BYTES", 2 * len(content))
    time.sleep(0.02)  # A tick of the file system's clock.
    cache_upkeep.tidy(tmp_path)
    monkeypatch.setattr(cache_upkeep, "_is_whole", pytest.fail)
    cache_upkeep.tidy(tmp_path)
    assert set(tmp_path.glob("*-cache")) == {entries[0], entries[2], tmp_path / "users-cache"}
