"""The model families. Each is one module, with its config, its network and its parameters."""

from typing import NamedTuple

from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.network.base import Network
from t5x_lite.network.config import ModelConfig
from t5x_lite.network.families import bart, t5, whisper


class Family(NamedTuple):
    config: type[ModelConfig]
    network: type[Network]


FAMILIES = {
    "t5": Family(*t5.FAMILY),
    "bart": Family(*bart.FAMILY),
    "whisper": Family(*whisper.FAMILY),
}
"""By the name that our checkpoints store."""


def family_name(config: ModelConfig) -> str:
    """Finds the nearest family, as one family's config may extend another's."""
    names = {family.config: name for name, family in FAMILIES.items()}
    return next(names[kind] for kind in type(config).__mro__ if kind in names)


def network_for(config: ModelConfig, special_tokens: SpecialTokens) -> Network:
    return FAMILIES[family_name(config)].network(config, special_tokens=special_tokens)


def of_its_family(network: Network) -> Network:
    """gin files say `network.Transformer`, whichever family's config a checkpoint gives it."""
    t5 = FAMILIES["t5"]
    misplaced = isinstance(network, t5.network) and not isinstance(network.config, t5.config)
    return network_for(network.config, network.special_tokens) if misplaced else network
