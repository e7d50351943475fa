"""Patterns for each string `format`, limited to forms that strict validators accept too."""

import functools
import zoneinfo

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.patterns import parse_pattern
from t5x_lite.constraints.compiler.schema.keywords import unsupported

DAY = "((0[13578]|1[02])-31|(0[13-9]|1[0-2])-(29|30)|(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8]))"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
DATE = f"({_YEAR}-{DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
SECONDS = r":[0-5][0-9](\.[0-9]{1,6})?"
OFFSET = f"(Z|[+-]{CLOCK})"
_N = "[0-9]{1,5}"
_HOURS = f"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DAYS = f"({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_FRONT = f"({_GROUP}(:{_GROUP}){{0,3}})?::"
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{_FRONT}({_GROUP}(:{_GROUP}){{0,2}})?)"
_V4_PREFIX, _V6_PREFIX = "(3[0-2]|[12]?[0-9])", "(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
# A network has no bit set past its prefix.
_V4_NETWORK = "|".join(
    r"\.".join([_OCTET] * size + ["0"] * (4 - size))
    + f"/({'|'.join(map(str, range(8 * size, 33)))})"
    for size in range(5)
)
_V6_NETWORK = f"{_IPV6}/128|" + "|".join(
    f"{':'.join([_GROUP] * size)}::/({'|'.join(map(str, range(16 * size, 129, 4)))})"
    for size in range(5)
)

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,30}[a-zA-Z0-9])?"
# Two hyphens may mark Punycode, and a last label that is a number an IP address.
_WORDS = "[a-zA-Z0-9]{0,29}(-[a-zA-Z0-9]{1,15}){0,2}"
_SUBDOMAIN = rf"[a-zA-Z0-9]{_WORDS}\."
_PORT = "(:([1-5]?[0-9]{1,4}|6[0-4][0-9]{3}))?"
_PART = "([a-zA-Z0-9._~!$&()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
HOST = f"(({_SUBDOMAIN}){{0,4}}[a-zA-Z]{_WORDS}|{_IPV4}){_PORT}"
PATH = f"([/?]{_PART})?(#{_PART})?"
# Mail is never sent to .arpa, .invalid, .local, .localhost, .onion or .test.
_TOP_LEVEL = "([a-zA-Z]{2,3}|info|online|tech|[b-hjkmnp-su-z][a-z]{3,19})"
_EMAIL = (
    rf"[\w+-]{{1,30}}(\.[\w+-]{{1,15}}){{0,2}}@({_SUBDOMAIN}){{1,2}}([a-z]{{2,20}}\.)?{_TOP_LEVEL}"
)


def _base64(plus: str, slash: str) -> str:
    """A pattern for the base64 of ASCII text, which decodes to valid bytes and valid text."""
    first, second, third = "[A-Za-f]", "[A-HQ-Xg-nw-z0-3]", "[ABEFIJMNQRUVYZcdghklopstwx014589]"
    ends = f"{first}([AQgw]==|{second}[AEIMQUYcgkosw048]=)"
    return f"({first}{second}{third}[A-Za-z0-9{slash}{plus}])*({ends})?"


def _uuid(version: object, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


PATTERNS = {
    "date": DATE,
    "time": CLOCK + SECONDS + OFFSET,
    "date-time": f"{DATE}T{CLOCK}{SECONDS}{OFFSET}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|{_N}W)",
    "email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL}){{0,5}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": f"[a-z][a-z0-9+.-]*:(//{HOST}{PATH}|[a-zA-Z0-9+]{_PART}(#{_PART})?)",
    "uuid": _uuid(_HEX, _HEX),
    "regex": r"\^?(([\w ,:@-]|\.|\\[dws.]|\[(a-z|A-Z|0-9){1,3}\])[*+?]?)*\$?",
    # The others are Pydantic's.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in range(1, 9)},
    "http-url": f"https?://{HOST}{PATH}",
    "name-email": f"{_EMAIL}|[a-zA-Z]{{1,30}}( [a-zA-Z]{{1,30}}){{0,3}} <{_EMAIL}>",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": f"{_IPV4}/{_V4_PREFIX}",
    "ipv6interface": f"{_IPV6}/{_V6_PREFIX}",
    "ipvanyinterface": f"{_IPV4}/{_V4_PREFIX}|{_IPV6}/{_V6_PREFIX}",
    "ipv4network": _V4_NETWORK,
    "ipv6network": _V6_NETWORK,
    "ipvanynetwork": f"{_V4_NETWORK}|{_V6_NETWORK}",
    "base64": _base64("+", "/"),
    "base64url": _base64("-", "_"),
    "binary": r"[\t\n -~]*",  # Its length is counted in bytes.
    "fraction": "-?[0-9]{1,15}(/[1-9][0-9]{0,14})?",
}
_REFUSED = {
    **dict.fromkeys(["file-path", "directory-path"], "which must exist on the disk"),
    "multi-host-uri": "whose schemes only the Pydantic type itself gives",
}
KNOWN = frozenset({*PATTERNS, *_REFUSED, "zoneinfo"})


@functools.cache
def format_node(name: str) -> ex.Node:
    """Returns the strings of a format. `name` is one of `KNOWN`."""
    if name in _REFUSED:
        raise unsupported("format", f"for {name!r}, {_REFUSED[name]}")
    if name == "zoneinfo":
        return ex.Choice(*map(ex.Text, sorted(zoneinfo.available_timezones())))
    return parse_pattern(f"(?a){PATTERNS[name]}", f"The format {name}")
