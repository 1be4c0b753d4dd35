"""What the devices of a cabling table are: servers, switches, or of another network."""

import re
from collections import defaultdict
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from difffabric.errors import InputError
from difffabric.fabric.names import natural_order
from difffabric.fabric.topology import Kind
from difffabric.unmodelled import not_modelled

# How switch systems and Linux name their interfaces, and how people name roles and devices.
_RDMA = r"mlx[45]_|bnxt_re|i?rdma|ionic|roce|ib[\dp]"
_LINUX = r"eth\d+(np\d+)?$|en[opsx]\w|em\d|p\d+p\d|nic|bond|([0-9a-f]{2,4}[:.-]){2,5}[0-9a-f]+$"
_SWITCH_PORT = (
    r"ethernet[ -]?\d|etp?\d|swp\d|(et|xe|ge)-\d|\w+gige?\d"
    r"|(e|eth|gi|te|twe|fo|hu|fh|\w*ge|\w*gigabitethernet) ?\d+/"
)
_MANAGEMENT_PORT = r"(?i)(mgmt|management|ma|me|fxp|bmc|ipmi|idrac|ilo|console)[\W\d]*"
_MANAGEMENT = "mgmt|management|oob|bmc|ipmi|console|pdu"
_WORDS = {
    Kind.HOST: "server|host|gpu|node|compute|storage|worker|dgx|hgx",
    Kind.SWITCH: "switch|sw|leaf|tor|(super)?spine|core|agg|aggregation|border|router",
}
_MANAGEMENT_GBPS = 10  # no management network is faster


class End(NamedTuple):
    device: str
    port: str


class Cable(NamedTuple):
    ends: tuple[End, End]
    gbps: float
    delay_us: float  # NaN where the row gives none
    line: int


def role_named(role: str) -> Kind | None:
    """None for the management network. The last word tells: a `storage leaf` is a switch."""
    kinds = [kind for word in _words(role) if (kind := _kind_by_word(word)) is not None]
    if _says(role, _MANAGEMENT) and Kind.HOST not in kinds[-1:]:
        return None
    if not kinds:
        raise InputError(f"unknown role {role!r}: write server, switch or management")
    return kinds[-1]


def is_interface(name: str) -> bool:
    return re.match(f"(?i){_SWITCH_PORT}|{_RDMA}", name) is not None


def without_management(cables: list[Cable], roles: dict[str, Kind | None]) -> list[Cable]:
    """Less the management network's, by the roles, speeds and names at their ends."""
    fastest: dict[str, float] = defaultdict(float)
    for cable in cables:
        for device, _ in cable.ends:
            fastest[device] = max(fastest[device], cable.gbps)
    top_gbps = max(fastest.values(), default=0)

    def is_management(end: End, gbps: float) -> bool:
        if roles.get(end.device, Kind.HOST) is None:
            return True
        if gbps > _MANAGEMENT_GBPS or gbps == top_gbps:
            return False
        is_onboard = re.match(f"(?i){_LINUX}", end.port) and gbps <= 2.5 < fastest[end.device]
        is_named = re.fullmatch(_MANAGEMENT_PORT, end.port) or _says(end.device, _MANAGEMENT)
        return bool(is_onboard or is_named)

    dropped = [each for each in cables if any(is_management(end, each.gbps) for end in each.ends)]
    # The switch that they lead to goes with all its cables, unless it has a fast one.
    devices = {
        device
        for device, port in (end for each in dropped for end in each.ends)
        if not (re.match(f"(?i){_LINUX}", port) or re.fullmatch(_MANAGEMENT_PORT, port))
        and roles.get(device, _kind_by_word(device)) != Kind.HOST
        and top_gbps > fastest[device] <= _MANAGEMENT_GBPS
    }
    lines = {each.line for each in dropped}
    return [
        each
        for each in cables
        if each.line not in lines and not any(end.device in devices for end in each.ends)
    ]


def kinds_of(cables: list[Cable], roles: dict[str, Kind | None]) -> dict[str, Kind]:
    ports, peers = defaultdict(list), defaultdict(set)
    for cable in cables:
        for end, far in (cable.ends, cable.ends[::-1]):
            ports[end.device].append(end.port)
            peers[end.device].add(far.device)
    kinds = {}
    for device in sorted(ports, key=lambda name: (natural_order(name), name)):
        kinds[device] = _kind(device, ports[device]) if roles.get(device) is None else roles[device]
    for device, kind in kinds.items():
        # What joins a server to something else may be a switch whose ports have Linux's names.
        may_forward = kind == Kind.HOST and device not in roles and len(peers[device]) > 1
        may_forward &= not any(re.match(f"(?i){_RDMA}", port) for port in ports[device])
        if kind is None or (may_forward and any(kinds[each] == kind for each in peers[device])):
            raise InputError(
                f"nothing says whether {device!r} is a switch or a server; "
                "add the columns `role` and `peer_role`"
            )
    return {device: kind for device, kind in kinds.items() if kind is not None}


def fastest_network(cables: list[Cable], kinds: dict[str, Kind]) -> list[Cable]:
    """Less the slower networks that the same servers are on: their ports are no GPUs."""
    networks = DisjointSet(kinds)
    access = []
    for cable in cables:
        server, switch = sorted((end.device for end in cable.ends), key=kinds.__getitem__)
        if kinds[server] == Kind.SWITCH:
            networks.merge(server, switch)
        elif kinds[switch] == Kind.SWITCH:
            access.append((switch, server, cable.gbps))
    network_gbps: dict[str, float] = defaultdict(float)
    server_gbps: dict[str, float] = defaultdict(float)
    for switch, server, gbps in access:
        network_gbps[networks[switch]] = max(network_gbps[networks[switch]], gbps)
        server_gbps[server] = max(server_gbps[server], gbps)
    left_out: set[str] = set()
    for switch, server, _ in sorted(access):
        if (
            switch not in left_out
            and (gbps := network_gbps[networks[switch]]) < server_gbps[server]
        ):
            if gbps > _MANAGEMENT_GBPS:
                cause = (
                    f"{switch} is in a separate network of {gbps:g} Gb/s, beside {server}'s of "
                    f"{server_gbps[server]:g} Gb/s, and only one network is modelled"
                )
                not_modelled(switch, cause, "remove the rows of one")
            left_out |= networks.subset(switch)
    return [each for each in cables if not any(end.device in left_out for end in each.ends)]


def _kind(device: str, ports: list[str]) -> Kind | None:
    """With no role given, the names of its ports tell, or else its own name."""

    def all_are(pattern: str) -> bool:
        return all(re.match(f"(?i){pattern}", port) for port in ports)

    if all_are(_SWITCH_PORT):
        return Kind.SWITCH if len(ports) > 1 else _kind_by_word(device)
    if len(ports) == 1 or any(re.match(f"(?i){_RDMA}", port) for port in ports):
        return Kind.HOST  # with one cable it forwards nothing
    if (kind := _kind_by_word(device)) is not None:
        return kind
    return Kind.HOST if all_are(_LINUX) else None


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower().partition(".")[0])


def _says(name: str, words: str) -> bool:
    return any(re.fullmatch(words, word) for word in _words(name))


def _kind_by_word(name: str) -> Kind | None:
    return next((kind for kind, words in _WORDS.items() if _says(name, words)), None)
