"""The rows of a cabling table as cables, each once and in one spelling."""

import re
from itertools import compress

import numpy as np
import pandas as pd

from difffabric import units
from difffabric.errors import InputError, at
from difffabric.fabric.builders import FIBRE_US_PER_KM
from difffabric.fabric.names import one_spelling, port_key
from difffabric.fabric.topology import MAX_LINKS, Kind
from difffabric.files import PathLike
from difffabric.formats.cabling.devices import (
    Cable,
    End,
    is_interface,
    role_named,
    without_management,
)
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


def is_cabling(text: str) -> bool:
    """By its headings, or else by an interface's name in a table's first row."""
    _, _, columns = header_of(
        text[:100_000], (*_ENDS, "bytes"), _ALIASES | {"size": "bytes"}, ["bytes"]
    )
    names = {each.name for each in columns}
    rows = [re.split(r'"?[,;\t] *"?', row) for row in text[:100_000].strip().split("\n")[:2]]
    has_port = [any(map(is_interface, re.split("[: ]", " ".join(row)) + row)) for row in rows]
    is_table = has_port == [False, True] and len(rows[0]) == len(rows[1]) > 2
    is_named = len(names & set(_ENDS)) > 2 and bool(names & {"port", "peer_port"})
    return "bytes" not in names and (is_named or is_table)


def read_cables(path: PathLike, delay_us: float) -> tuple[list[Cable], dict[str, Kind | None]]:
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
        rows = without_management(_without_bundles(_rows(table, delay_us)), roles)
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
                kind = role_named(role)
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
