"""One adapter for each tool. A worker imports only its own, so it pays for no other."""

import abc
from collections.abc import Callable

from benchmarks.protocol import OURS, Job, Setup, Tokens

# For each input, its hypotheses, best first.
Call = Callable[[], list[Tokens]]


class Tool(abc.ABC):
    versions: dict[str, str]
    device_name: str = "cpu"

    @abc.abstractmethod
    def prepare(self, job: Job) -> Call:
        """Does what is not timed, and returns the call that is."""

    def counts(self) -> dict[str, int]:
        return {}

    def device_peak_bytes(self) -> int | None:
        return None


def load_tool(setup: Setup) -> Tool:
    if setup.family in OURS:
        from benchmarks.tools.ours import Ours

        return Ours(setup)
    if setup.family == "transformers":
        from benchmarks.tools.hugging_face import Transformers

        return Transformers(setup)
    from benchmarks.tools.ctranslate import CTranslate2

    return CTranslate2(setup)
