"""What the import layers cannot check: which files may name a thing."""

import re
from pathlib import Path

import pytest

import t5x_lite

PACKAGE = Path(t5x_lite.__file__).parent


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"default_backend|\b(local_)?devices\(|device_count|device_kind", ("backends/",)),
        (
            "T5Config",
            ("network/families/t5.py", "network/__init__.py", "checkpoints/formats/t5x.py"),
        ),
    ],
    ids=["the devices", "T5's config"],
)
def test_only_its_owners_name(pattern, allowed):
    users = [
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if re.search(pattern, path.read_text())
    ]
    assert users and [name for name in users if not name.startswith(allowed)] == []
