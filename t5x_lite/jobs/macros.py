"""Finds the macros that are used and not set, or set and not used."""

import difflib
import logging
from typing import Any

import gin
from gin import config_parser

from t5x_lite.base.errors import InputError

# T5X's run files use these, for settings that change no result.
_WITHOUT_EFFECT = ("USE_HARDWARE_RNG", "EVALUATOR_USE_MEMORY_CACHE")

logger = logging.getLogger(__name__)


class Macros(config_parser.ParserDelegate):
    """The macros that the present configuration sets, and those that it uses."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.used: set[str] = set()
        self.required: list[str] = []
        for statement in config_parser.ConfigParser(gin.config_str(), self):
            if isinstance(statement, config_parser.BindingStatement):
                name = ".".join(filter(None, (statement.selector, statement.arg_name)))
                name = "/".join(filter(None, (statement.scope, name)))
                if statement.value == "%gin.REQUIRED":
                    self.required.append(name)
                if not statement.arg_name:
                    self.values[name] = statement.value

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> str:
        return f"@{scoped_configurable_name}"

    def macro(self, macro_name: str) -> str:
        self.used.add(macro_name)
        return f"%{macro_name}"

    def check(self, defaults: "Macros") -> None:
        for name, value in self.values.items():
            is_default = name in defaults.values and defaults.values[name] == value
            if name not in {*self.used, *_WITHOUT_EFFECT} and not is_default:
                close = difflib.get_close_matches(name, sorted(self.used), n=1, cutoff=0.8)
                hint = f" Did you mean {close[0]}?" if close else ""
                logger.warning("The macro %s is set, but nothing uses it.%s", name, hint)
        unset = [name for name in self.used - set(self.values) if not _is_constant(name)]
        if missing := sorted({*unset, *self.required}):
            raise InputError(
                f"No value is set for {', '.join(missing)}. Set it in a gin file, or pass "
                f"--gin.{missing[0]}=VALUE."
            )


def _is_constant(name: str) -> bool:
    try:
        gin.query_parameter(name)
    except ValueError:
        return False
    return True
