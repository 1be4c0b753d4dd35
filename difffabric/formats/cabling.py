"""A cabling table as a fabric: a row for each cable, with the devices and ports at its ends."""

import re
from collections import defaultdict
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from difffabric import units
from difffabric.errors import InputError, at
from difffabric.fabric.builders import FIBRE_US_PER_KM, NVLINK_DELAY_US
from difffabric.fabric.names import natural_order, one_spelling, port_key
from difffabric.fabric.topology import MAX_LINKS, MAX_NODES, Fabric, Kind
from difffabric.files import PathLike
from difffabric.formats.text.csv_table import (
    NOTHING,
    PLACEHOLDER,
    Extra,
    aliases_of,
    header_of,
    quantities,
    read_table,
)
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


def _end_headings(name: str, sides: str) -> dict[str, str]:
    """What LLDP, NetBox and people call the columns of one end of a cable."""
    prefix = "peer_" if name == "peer" else ""
    words = {
        f"{prefix}port": ("port", "interface", "intf", "port id", "termination"),
        name: ("device", "device id", "hostname", "system name", "host", "switch", "node", ""),
        f"{prefix}role": ("role", "device role"),
    }
    return {
        heading: column
        for column, each in words.items()
        for word in each
        for side in sides.split(",")
        for heading in (f"{side} {word}", f"{word} {side}")
        if heading.strip()
    }


_ENDS = ("device", "port", "peer", "peer_port")
_WITH_UNITS = ("speed", "peer_speed", "delay", "length")
_STATES = ("status", "admin_status")
_TEXTS = (*_ENDS, "role", "peer_role", "length_unit", *_STATES)
_OPTIONAL = (*_WITH_UNITS[1:], *_TEXTS[4:])
_ALIASES = (
    _end_headings("device", "local,,a,side a,a side,source,src,from")
    | _end_headings("peer", "peer,remote,neighbor,neighbour,b,z,side b,z side,destination,dst,to")
    | aliases_of(
        port="side a name",
        peer="server",
        peer_port="side b name, server port, nic",
        speed="link speed, port speed, bandwidth, rate, gbps, mbps",
        peer_speed="remote speed",
        delay="latency",
        length="cable length, distance",
        status="oper status, oper, link status, link state, state",
        admin_status="admin state, admin, enabled",
    )
)
_BEARING = (
    r"speed|bandwidth|[kmg]bps|delay|latency|rtt|distance|km|count|qty|quantity|links|cables|loss"
)
_UNUSED = (
    rf"{PLACEHOLDER}|(?i:[<(\[]?(spare|free|empty|open|vacant|available|reserved|future|n/?c"
    r"|(not |un|dis)(used|connected|assigned|patched|advertised|received)"
    r"|no (link|cable|peer|neighbou?r))[>)\]]?)"
)
_BUNDLE = re.compile(r"(po|ae|bond|lag|bundleether|ethtrunk)\d+")  # as `port_key` spells them
_UP = rf"{NOTHING}|(?i:up|connected|active|installed|enabled?|in.?use|ok|verified|true|yes|1)"
_DOWN = r"(?i).*down.*|.*disabled?|not.?connect(ed)?|disconnected|failed|offline|false|no|0"


class End(NamedTuple):
    device: str
    port: str


class Cable(NamedTuple):
    ends: tuple[End, End]
    gbps: float
    delay_us: float  # NaN where the row gives none
    line: int


def is_cabling(text: str) -> bool:
    """By its headings, or else by an interface's name in a table's first row."""
    _, _, columns = header_of(
        text[:100_000], (*_ENDS, "bytes"), _ALIASES | {"size": "bytes"}, ["bytes"]
    )
    names = {each.name for each in columns}
    rows = [re.split(r'"?[,;\t] *"?', row) for row in text[:100_000].strip().split("\n")[:2]]
    has_port = [any(map(_is_interface, re.split("[: ]", " ".join(row)) + row)) for row in rows]
    is_table = has_port == [False, True] and len(rows[0]) == len(rows[1]) > 2
    is_named = len(names & set(_ENDS)) > 2 and bool(names & {"port", "peer_port"})
    return "bytes" not in names and (is_named or is_table)


def read_cabling(
    path: PathLike, *, delay_us: float = 1, nvlink_gbps: float = 2880, dual_homed: bool = False
) -> Fabric:
    """Each port of a server is a host, or with `dual_homed` each two; they share an NVSwitch.

    Hosts take their ids in the order of their names. A cable may be listed from both ends.
    Unused ports, links that are down and the management network are left out.
    """
    cables, roles = _read_cables(path, delay_us)
    with at(path):
        kinds = _kinds_of(cables, roles)
        if not (cables := _fastest_network(cables, kinds)):
            raise InputError("the table has no cable in use")
        return _fabric(cables, kinds, delay_us, 1 + dual_homed, nvlink_gbps)


def _fabric(
    cables: list[Cable],
    kinds: dict[str, Kind],
    delay_us: float,
    ports_a_host: int,
    nvlink_gbps: float,
) -> Fabric:
    ports: dict[str, list[str]] = defaultdict(list)
    for device, port in (end for cable in cables for end in cable.ends):
        ports[device].append(port)
    kinds = {device: kind for device, kind in kinds.items() if device in ports}
    names: list[str] = []
    node_of: dict[End, int] = {}
    servers: dict[str, range] = {}
    for server in (device for device, kind in kinds.items() if kind == Kind.HOST):
        own, first = sorted(ports[server], key=natural_order), len(names)
        node_of |= {End(server, port): first + i // ports_a_host for i, port in enumerate(own)}
        nics = own[::ports_a_host]
        names += [f"{server}/{nic}" for nic in nics] if len(nics) > 1 else [server]
        if len(nics) > 1:
            servers[server] = range(first, len(names))
    hosts = len(names)
    links = [
        (host, hosts + place, nvlink_gbps, NVLINK_DELAY_US)
        for place, members in enumerate(servers.values())
        for host in members
    ]
    interfaces = [""] * (2 * len(links))
    names += [f"{server}/nvswitch" for server in servers]
    for switch in (device for device, kind in kinds.items() if kind == Kind.SWITCH):
        node_of |= {End(switch, port): len(names) for port in ports[switch]}
        names.append(switch)
    if len(names) > MAX_NODES:
        raise InputError(f"{len(names):,} hosts and switches is over the limit of {MAX_NODES:,}")
    # In the order of the nodes, so that the order of the rows changes no route.
    upwards: list[tuple[End, End, Cable]] = []
    for cable in cables:
        a, b = sorted(cable.ends, key=node_of.__getitem__)
        upwards.append((a, b, cable))
    upwards.sort(key=lambda each: (node_of[each[0]], node_of[each[1]], natural_order(each[0].port)))
    for a, b, cable in upwards:
        late_us = delay_us if np.isnan(cable.delay_us) else cable.delay_us
        links.append((node_of[a], node_of[b], cable.gbps, late_us))
        interfaces += [a.port, b.port]
    fabric = Fabric.of(
        links,
        nvswitches=np.arange(hosts, hosts + len(servers)).tolist(),
        switches=np.arange(hosts + len(servers), len(names)).tolist(),
    )
    return fabric.replace(names=tuple(names), interfaces=tuple(interfaces))


# The rows as cables, each once and in one spelling.


def _read_cables(path: PathLike, delay_us: float) -> tuple[list[Cable], dict[str, Kind | None]]:
    """The cables that carry data, and the roles that the table gives."""
    table = read_table(
        path,
        (*_ENDS, "speed"),
        _OPTIONAL,
        _ALIASES,
        _TEXTS,
        with_units=_WITH_UNITS,
        bears=_bears,
        most_rows=2 * MAX_LINKS,
    )
    with at(path):
        table = _in_use(_spelt_alike(_plugged(table)))
        roles = _given_roles(table)
        rows = _without_management(_without_bundles(_rows(table, delay_us)), roles)
        return _each_once(path, rows), roles


def _bears(extra: Extra) -> bool:
    return extra.says(_BEARING) and extra.has_numbers() and not extra.says("max|supported")


def _plugged(table: pd.DataFrame) -> pd.DataFrame:
    """Less the rows of ports with nothing at the far end."""
    unused = np.zeros(len(table), bool)
    for device, port in (_ENDS[:2], _ENDS[2:]):
        names, ports = table[device], table[port]
        no_device = names.str.fullmatch(_UNUSED)
        # One word in both cells is a placeholder too, as is a look-up's 0 for an empty cell.
        is_zero = (names == "0") & (set(names[names.str.isdecimal()]) == {"0"})
        is_word = ~names.str.contains(r"\d") | is_zero
        unused |= (no_device & ports.str.fullmatch(_UNUSED)) | ((names == ports) & is_word)
    for column in _ENDS:
        cells = table[column][~unused]
        is_missing = cells == "" if "port" in column else cells.str.fullmatch(_UNUSED)
        for line, cell in cells[is_missing].items():
            with at(table.attrs["path"], line, column):
                raise InputError(f"{cell!r} names no device; name it" if cell else "empty")
    return table[~unused]


def _spelt_alike(table: pd.DataFrame) -> pd.DataFrame:
    """With one spelling for each device and port: a port's as its own system has it in full."""
    devices = one_spelling([*table["device"].tolist(), *table["peer"].tolist()])
    table = table.assign(device=table["device"].map(devices), peer=table["peer"].map(devices))
    near, far = _ends(table)
    keys = {port: port_key(port) for port in {end.port for end in near + far}}
    rank = {p: (-len(p), not p.startswith("Eth"), p.swapcase()) for p in keys}
    fullest: dict[tuple[str, str], str] = {}
    for device, port in sorted({*near, *far}, key=lambda end: rank[end.port]):
        fullest.setdefault((device, keys[port]), port)
    return table.assign(
        port=[fullest[device, keys[port]] for device, port in near],
        peer_port=[fullest[device, keys[port]] for device, port in far],
    )


def _ends(table: pd.DataFrame) -> tuple[list[End], list[End]]:
    device, port, peer, peer_port = (table[column].tolist() for column in _ENDS)
    return list(map(End, device, port)), list(map(End, peer, peer_port))


def _in_use(table: pd.DataFrame) -> pd.DataFrame:
    """Less the cables that either end says are down."""
    pairs = [frozenset(ends) for ends in zip(*_ends(table), strict=True)]
    down: set[frozenset[End]] = set()
    for column in (column for column in _STATES if column in table):
        cells, heading = table[column], table.attrs["columns"][column].heading
        is_down = cells.str.fullmatch(_DOWN)
        for line, cell in cells[~is_down & ~cells.str.fullmatch(_UP)].head(1).items():
            with at(table.attrs["path"], line):
                cause = f"the {heading} {cell!r} does not say whether the cable carries traffic"
                not_modelled(heading, cause, "write up or down")
        down |= {pairs[row] for row in np.flatnonzero(is_down)}
    return table[np.array([pair not in down for pair in pairs], bool)]


def _rows(table: pd.DataFrame, delay_us: float) -> list[Cable]:
    gbps = np.fmin(*(quantities(table, end, units.gbps, np.nan) for end in ("speed", "peer_speed")))
    if {"length", "length_unit"} <= set(table):
        with_unit = table["length"] + " " + table["length_unit"]
        table = table.assign(length=with_unit.where(table["length"] != "", ""))
    fibre_us = quantities(table, "length", units.length_m, np.nan) * FIBRE_US_PER_KM / 1000
    given_us = quantities(table, "delay", units.time_us, np.nan)
    late_us = np.where(np.isnan(given_us), delay_us + fibre_us, given_us)
    ends = zip(*_ends(table), strict=True)
    return list(map(Cable, ends, gbps.tolist(), late_us.tolist(), table.index))


def _without_bundles(rows: list[Cable]) -> list[Cable]:
    """A port channel or a bond is no further cable where its members are listed."""
    ports = {end.port for row in rows for end in row.ends}
    bundles = {port for port in ports if _BUNDLE.fullmatch(port_key(port))}
    pairs = [frozenset(end.device for end in row.ends) for row in rows]
    is_member = [not any(end.port in bundles for end in row.ends) for row in rows]
    cabled = set(compress(pairs, is_member))
    return [row for n, row in enumerate(rows) if is_member[n] or pairs[n] not in cabled]


def _given_roles(table: pd.DataFrame) -> dict[str, Kind | None]:
    """None for a device of the management network."""
    roles: dict[str, Kind | None] = {}
    for device, column in (("device", "role"), ("peer", "peer_role")):
        pairs = table[[device, column]].drop_duplicates() if column in table else pd.DataFrame()
        for line, name, role in pairs.itertuples():
            if re.fullmatch(PLACEHOLDER, role):
                continue
            with at(table.attrs["path"], line, column):
                kind = _role_named(role)
                if roles.setdefault(name, kind) != kind:
                    raise InputError(f"{name} has another role on another line; give it one")
    return roles


def _each_once(path: PathLike, rows: list[Cable]) -> list[Cable]:
    """A cable that is listed from both ends is one. Either row may give its speed or delay."""
    plugged: dict[End, Cable] = {}
    listed = {row.ends for row in rows}
    for row in rows:
        for end in (end for end in row.ends if end in plugged):
            first = plugged[end]
            far = first.ends[first.ends[0] == end]
            with at(path, row.line):
                if set(first.ends) != set(row.ends) or abs(first.gbps - row.gbps) > 0:
                    raise InputError(
                        f"{end.device} {end.port} goes to {far.device} {far.port} at "
                        f"{first.gbps:g} Gb/s on line {first.line}; a port takes one cable"
                    )
                if abs(first.delay_us - row.delay_us) > 1e-9:
                    raise InputError(f"line {first.line} gives this cable another delay or length")
            gbps, delay_us = np.fmax(first[1:3], row[1:3]).tolist()
            row = Cable(first.ends, gbps, delay_us, first.line)
        plugged |= dict.fromkeys(row.ends, row)
    cables = list({cable.ends: cable for cable in plugged.values()}.values())
    for cable in (cable for cable in cables if np.isnan(cable.gbps)):
        with at(path, cable.line):
            raise InputError("speed: empty")
    _refuse_aliases(path, [cable for cable in cables if cable.ends[::-1] not in listed])
    return cables


def _refuse_aliases(path: PathLike, listed_once: list[Cable]) -> None:
    """LLDP may give a far port by an alias, as SONiC's `etp1`, which would count a cable twice."""
    from_to = {(cable.ends[0].device, cable.ends[1].device): cable for cable in listed_once}
    for (near, far), cable in from_to.items():
        if (back := from_to.get((far, near))) and back.line < cable.line:
            pairs = list(zip(cable.ends, back.ends[::-1], strict=True))
            forms = [{re.sub(r"\d+|s\d+$", "", port_key(end.port)) for end in p} for p in pairs]
            if all(len(each) > 1 for each in forms):
                with at(path, cable.line):
                    raise InputError(
                        f"this may be the cable of line {back.line}, where {near}'s port is "
                        f"{back.ends[1].port} and not {cable.ends[0].port}; name ports in one way"
                    )


# What the devices are: servers, switches, or of another network.


def _role_named(role: str) -> Kind | None:
    """None for the management network. The last word tells: a `storage leaf` is a switch."""
    kinds = [kind for word in _words(role) if (kind := _kind_by_word(word)) is not None]
    if _says(role, _MANAGEMENT) and Kind.HOST not in kinds[-1:]:
        return None
    if not kinds:
        raise InputError(f"unknown role {role!r}: write server, switch or management")
    return kinds[-1]


def _is_interface(name: str) -> bool:
    return re.match(f"(?i){_SWITCH_PORT}|{_RDMA}", name) is not None


def _without_management(cables: list[Cable], roles: dict[str, Kind | None]) -> list[Cable]:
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


def _kinds_of(cables: list[Cable], roles: dict[str, Kind | None]) -> dict[str, Kind]:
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


def _fastest_network(cables: list[Cable], kinds: dict[str, Kind]) -> list[Cable]:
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
