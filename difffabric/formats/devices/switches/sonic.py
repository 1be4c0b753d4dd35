"""SONiC's `config_db.json`. A statement is a table, a key and a field."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

from difffabric.errors import InputError, at
from difffabric.fabric.names import port_key
from difffabric.fabric.pfc import Pfc
from difffabric.fabric.topology import Fabric
from difffabric.files import PathLike
from difffabric.formats.devices.plan import UNCONFIRMED, comment, own_file, quoted, shell_script
from difffabric.formats.devices.switches.switch import (
    GIVE_THRESHOLDS,
    KEEP,
    QUEUES,
    SPECTRUM_STEP_BYTES,
    Balancing,
    Change,
    DropsError,
    Key,
    LackError,
    Queue,
    Statements,
    Switch,
    Wanted,
    Weights,
    configuration_text,
    expanded,
    new_name,
    shaped,
    unused_name,
)
from difffabric.formats.devices.thresholds import Ecn, Profile
from difffabric.units import number as parse

_COLOURS = ("green", "yellow", "red")  # RoCE is green, but some chips read only red's thresholds
_SIZES = ("min_threshold", "max_threshold")
_REFERENCES = ("wred_profile", "scheduler")
_TABLES = (
    *("DEVICE_METADATA", "PORT", "PORT_QOS_MAP", "MAP_PFC_PRIORITY_TO_QUEUE", "PFC_WD"),
    *("QUEUE", "WRED_PROFILE", "SCHEDULER", "ARS_PROFILE", "ARS_OBJECT", "BUFFER_QUEUE"),
    *("BUFFER_PG", "BUFFER_PROFILE", "BUFFER_POOL", "DEFAULT_LOSSLESS_BUFFER_PARAMETER"),
)

Row = dict[str, str]


class Sonic(Switch):
    """A queue's place is its WRED profile, or empty."""

    system = "sonic"
    marking_word = "wred_profile"
    pfc_words = "`pfc_enable` in PORT_QOS_MAP"
    save = ("sonic-cfggen -d --print-data",)
    saved_as = "config_db.json"
    verify = ("ecnconfig -l", "show queue wredcounters")

    @staticmethod
    def recognizes(text: str) -> bool:
        return bool(re.search(r'"(WRED_PROFILE|PORT_QOS_MAP|DEVICE_METADATA)["|]', text)) or (
            bool(re.match(r'\s*\{\s*["}]', text)) and '"tlv_configuration"' not in text
        )

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Tables are nested, or flat as `TABLE|KEY`, as the switch's database holds them."""
        statements: Statements = {}
        tables = set()
        for name, content in _document(path).items():
            table, flat, key = name.partition("|")
            if table not in _TABLES:
                continue
            tables.add(table)
            if flat and isinstance(content, dict):
                content = {key: content.get("value", content)}  # redis-dump wraps each row
            if not (
                isinstance(content, dict) and all(isinstance(r, dict) for r in content.values())
            ):
                raise InputError(f"{table} must hold an object for each name")
            for key, row in content.items():
                fields = {k: str(v) for k, v in row.items() if v is not None} or {"": ""}
                statements |= {(table, key, k): v for k, v in fields.items()}
        is_whole = (
            "PORT_QOS_MAP" in tables or ("DEVICE_METADATA", "localhost", "hwsku") in statements
        )
        return cls(statements, str(path), is_excerpt=not is_whole)

    @property
    def hostname(self) -> str:
        return self.row("DEVICE_METADATA", "localhost").get("hostname", "")

    def _named(self, table: str, reference: str | None) -> Row:
        return self.row(table, _bare(reference or ""))

    @cached_property
    def _keys(self) -> dict[tuple[str, str, int | None], str]:
        """The key of each port's row, or queue's, such as `Ethernet0,Ethernet4|3-4`."""
        keys: dict[tuple[str, str, int | None], str] = {}
        for table in ("PORT_QOS_MAP", "PFC_WD"):
            keys |= {(table, p, None): key for key in self.names(table) for p in key.split(",")}
        for table in ("QUEUE", "BUFFER_PG", "BUFFER_QUEUE"):
            for key in self.names(table):
                *_, ports, numbers = ["", *key.split("|")]
                keys |= {(table, p, n): key for p in ports.split(",") for n in expanded(numbers)}
        return keys

    def _of(self, table: str, port: str, number: int | None = None) -> Row:
        return self.row(table, self._keys.get((table, port, number), ""))

    def ports(self) -> list[str]:
        tables = ("QUEUE",) if self.is_excerpt else ("QUEUE", "PORT_QOS_MAP")
        ports = [port for table, port, _ in self._keys if table in tables and port != "global"]
        return list(dict.fromkeys(ports if self.is_excerpt else [*self.names("PORT"), *ports]))

    @cached_property
    def _by_key(self) -> dict[str, str]:
        """LLDP shows a port's alias."""
        aliases = {port_key(self.row("PORT", p).get("alias", "")): p for p in self.ports()}
        return aliases | {port_key(port): port for port in self.ports()}

    def gbps(self, port: str) -> float | None:
        mbps = self.row("PORT", port).get("speed")
        return parse(mbps, whole=True) / 1000 if mbps else None

    def is_in_use(self, port: str) -> bool:
        return self.row("PORT", port).get("admin_status") != "down"

    def _priorities(self, port: str) -> list[int]:
        return expanded(self._of("PORT_QOS_MAP", port).get("pfc_enable", ""))

    def lossless(self) -> list[int]:
        return sorted({each for port in self.ports() for each in self._priorities(port)})

    def lossless_queues(self, port: str) -> list[int]:
        if self.is_excerpt:  # SONiC's templates make 3 and 4 lossless
            marking = [each for each in QUEUES if self.marks(self.place(port, each))]
            return [each for each in marking if each in (3, 4)] or marking
        return [self.queue_of(port, each) for each in self._priorities(port)]

    def queue_of(self, port: str, priority: int) -> int:
        name = self._of("PORT_QOS_MAP", port).get("pfc_to_queue_map")
        queues = self._named("MAP_PFC_PRIORITY_TO_QUEUE", name)
        return int(parse(queues.get(str(priority), priority), whole=True))

    def _scheduler(self, queue: Queue) -> Row:
        return self._named(
            "SCHEDULER", self._of("QUEUE", queue.port, queue.number).get("scheduler")
        )

    def weight(self, queue: Queue) -> float | None:
        if not (row := self._scheduler(queue)):
            return None
        return math.inf if row.get("type", "").upper() == "STRICT" else parse(row.get("weight", 1))

    def drop_share(self, queue: Queue) -> float | None:
        name = self._of("BUFFER_QUEUE", queue.port, queue.number).get("profile")
        return _share(self._named("BUFFER_PROFILE", name))

    def place(self, port: str, number: int) -> Key:
        name = _bare(self._of("QUEUE", port, number).get("wred_profile", ""))
        return (name,) if self.row("WRED_PROFILE", name) else ()

    def _profile(self, place: Key) -> Row:
        return self.row("WRED_PROFILE", *place) if place else {}

    def marks(self, place: Key) -> bool:
        return "green" in _marked(self._profile(place))

    def profiles(self) -> dict[str, Key]:
        return {name: (name,) for name in self.names("WRED_PROFILE") if self.marks((name,))}

    def ecn(self, place: Key, gbps: float, fabric: Fabric) -> Ecn:
        row = self._profile(place)
        prefix, colours = _marking_fields(row)
        if not colours:
            cause = f"the profile {place[0]!r} has no green_min_threshold and its maximum"
            raise LackError("wred_profile", cause, GIVE_THRESHOLDS)
        colour = colours[0]
        low, high = (parse(row[f"{prefix}{colour}_{size}"], whole=True) for size in _SIZES)
        percent = row.get(f"ecn_{colour}_mark_probability") or row.get(f"{colour}_drop_probability")
        return Ecn(low / 1000, high / 1000, parse(percent or 100, whole=True) / 100)

    def _buffer_profile(self, queue: Queue) -> Row:
        """Of the port's lossless priority group. The dynamic buffer model gives no `xoff`."""
        for number in dict.fromkeys([queue.number, *self._priorities(queue.port), *QUEUES]):
            group = self._of("BUFFER_PG", queue.port, number)
            row = self._named("BUFFER_PROFILE", group.get("profile"))
            is_dynamic = row.get("headroom_type") == "dynamic"
            if is_dynamic or (group and group.get("profile", "NULL") == "NULL"):
                return self._dynamic_defaults | row
            if "xoff" in row or (row and number in self._priorities(queue.port)):
                return row
        return self._dynamic_defaults

    @cached_property
    def _dynamic_defaults(self) -> Row:
        if self.row("DEVICE_METADATA", "localhost").get("buffer_model") == "traditional":
            return {}
        rows = self.under("DEFAULT_LOSSLESS_BUFFER_PARAMETER").items()
        return {key[-1].removeprefix("default_"): value for key, value in rows}

    def pfc(self, queue: Queue) -> Pfc:
        row, watchdog = self._buffer_profile(queue), self._of("PFC_WD", queue.port)
        is_static = "static_th" in row and "dynamic_th" not in row
        watchdog_ms = watchdog.get("action") != "alert" and watchdog.get("detection_time")
        return Pfc(
            share=_share(row),
            threshold_bytes=parse(row["static_th"], whole=True) if is_static else None,
            headroom_bytes=parse(row.get("xoff", 0), whole=True) or None,
            resume_bytes=parse(row.get("xon_offset", Pfc.resume_bytes), whole=True),
            watchdog_us=1000 * parse(watchdog_ms or 0, whole=True) or None,
        )

    def pool_bytes(self, queue: Queue) -> float | None:
        name = self._buffer_profile(queue).get("pool", "ingress_lossless_pool")
        return parse(self._named("BUFFER_POOL", name).get("size", 0), whole=True) or None

    def lacks(self, queue: Queue, fabric: Fabric) -> Iterator[LackError]:
        profile = self._profile(queue.place)
        if not self.marks(queue.place) and profile.get("wred_green_enable", "").lower() == "true":
            yield DropsError("wred_green_enable", f"wred_green_enable of {queue.place[0]}")
        for row in (
            self._of("QUEUE", queue.port, queue.number),
            self._of("PORT_QOS_MAP", queue.port),
        ):
            if (rate := self._named("SCHEDULER", row.get("scheduler")).get("pir", "0")) != "0":
                yield shaped("pir", f"pir {rate}")

    def balancing(self) -> Balancing | None:
        rows = self.under("ARS_PROFILE") | self.under("ARS_OBJECT")
        per_packet = any(value.startswith("per_packet") for value in rows.values())
        return Balancing("ARS_PROFILE", per_packet) if rows else None

    def step_bytes(self, fabric: Fabric) -> float:
        platform = self.row("DEVICE_METADATA", "localhost").get("platform", "")
        spectrum = re.search(r"(?:mlnx|nvidia)_m?sn([345])\d{3}", platform)
        if spectrum and fabric.ecn_step_bytes == 1:
            return SPECTRUM_STEP_BYTES[spectrum[1]]
        return fabric.ecn_step_bytes

    def changed(self, wanted: Wanted, fabric: Fabric) -> Statements:
        """Copies of the profiles, since lossy queues may share them."""
        new, taken, by_key = (
            dict(self.statements),
            set(self.names("WRED_PROFILE")),
            defaultdict(list),
        )
        for queue, change in wanted:
            key = self._keys.get(("QUEUE", queue.port, queue.number))
            by_key[key or f"{queue.port}|{queue.number}"].append((queue, change))
        references = [v for k, v in self.under("QUEUE").items() if k[1] in _REFERENCES]
        brackets = references and all(each.startswith("[") for each in references)
        copies: dict[tuple[Key, Change], str] = {}
        for key, pairs in by_key.items():
            (queue, change), changes = pairs[0], {change for _, change in pairs}
            if changes == {KEEP}:
                continue
            numbers = set(expanded(key.rpartition("|")[2]))
            if len(changes) > 1 or numbers > {each.number for each, _ in pairs}:
                raise InputError(f"QUEUE {key} also holds queues that are not to change; split it")
            if (queue.place, change) not in copies:
                taken.add(name := new_name(queue.gbps, taken))
                copies[queue.place, change] = name
                new |= _statements(name, _with_change(self._profile(queue.place), change))
            name = copies[queue.place, change]
            new["QUEUE", key, "wred_profile"] = f"[WRED_PROFILE|{name}]" if brackets else name
        # A chip holds few profiles, so those that an earlier plan made go once they are unused.
        used = {_bare(value) for key, value in new.items() if key[2] == "wred_profile"}
        stale = {p[0] for p, _ in copies if p and p[0].startswith("DIFFFABRIC_")} - used
        return {k: v for k, v in new.items() if not (k[0] == "WRED_PROFILE" and k[1] in stale)}

    def weighted(self, weights: Weights) -> Statements:
        """Copies of the schedulers, which other queues may share."""
        new, taken = dict(self.statements), set(self.names("SCHEDULER"))
        copies: dict[tuple[str, int], str] = {}
        for queue, weight in weights:
            key = self._keys["QUEUE", queue.port, queue.number]
            if len(expanded(key.rpartition("|")[2])) > 1:
                raise InputError(f"QUEUE {key} holds several queues, so one weight; split it")
            old = self.statements["QUEUE", key, "scheduler"]
            if (old, weight) not in copies:
                taken.add(name := unused_name(f"DIFFFABRIC_W{weight}", taken))
                copies[old, weight] = f"[SCHEDULER|{name}]" if old.startswith("[") else name
                row = self._scheduler(queue) | {"weight": str(weight)}
                new |= {("SCHEDULER", name, field): value for field, value in row.items()}
            new["QUEUE", key, "scheduler"] = copies[old, weight]
        return new

    def defined(self, profiles: Sequence[Profile], number: int, fabric: Fabric) -> Statements:
        new: Statements = {}
        for profile in profiles:
            new |= _statements(profile.name, _with_change({}, Change(*profile.ecn)))
        return new

    def by_hand(self, profile: Profile, number: int) -> str:
        return f"Make {profile.name}, which never drops, queue {number}'s on {profile.ports}."

    def commands(self, old: Statements, new: Statements, notes: Sequence[str]) -> dict[str, str]:
        """Loading merges, so what must go is deleted by name."""
        loaded: dict[str, dict[str, Row]] = defaultdict(lambda: defaultdict(dict))
        for (table, key, field), value in new.items():
            if old.get((table, key, field)) != value:
                loaded[table][key][field] = value
        kept = {key[:2] for key in new}
        gone = [key for key in old if key not in new]
        deletes = [
            f"sudo sonic-db-cli CONFIG_DB hdel {quoted(f'{table}|{key}')} {quoted(field)}"
            if (table, key) in kept
            else f"sudo sonic-db-cli CONFIG_DB del {quoted(f'{table}|{key}')}"
            for table, key, field in sorted(gone, key=lambda key: key[0] != "QUEUE")
        ]
        lines = [
            *map(comment, notes),
            comment(f"sonic-cfggen, sonic-db-cli and `config save` are {UNCONFIRMED}."),
            f"sudo config load -y {own_file('.json')}",
            *dict.fromkeys(deletes),
            "sudo config save -y",
        ]
        lines = lines if loaded or gone else [comment("Nothing to change.")]
        return {".json": json.dumps(loaded, indent=2) + "\n", ".sh": shell_script(*lines)}


def _document(path: PathLike) -> dict[str, Any]:
    """The JSON, without the prompts or messages that were saved above and below it."""
    text = configuration_text(path)
    opening = re.compile(r"(?m)^[ \t]*+\{")
    try:
        start = match.end() - 1 if (match := opening.search(text)) else 0
        document, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        with at(path, getattr(error, "lineno", None)):
            raise InputError(f"not valid JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(document, dict) or re.search(r'"\s*:', text[:start] + text[end:]):
        raise InputError("give one switch's whole configuration, as one JSON object, in each file")
    if "localhost" in document:
        raise InputError("the tables are nested by chip, under `localhost`; give one chip's alone")
    return document


def _share(profile: Row) -> float | None:
    return 2.0 ** max(min(parse(profile["dynamic_th"]), 8), -8) if "dynamic_th" in profile else None


def _bare(reference: str) -> str:
    """Before September 2021 a reference was `[TABLE|NAME]`."""
    return reference.strip("[]").rpartition("|")[2] if reference.startswith("[") else reference


def _marked(profile: Row) -> list[str]:
    mode = profile.get("ecn", "ecn_none").lower()
    return [colour for colour in _COLOURS if mode == "ecn_all" or colour in mode.split("_")]


def _marking_fields(profile: Row) -> tuple[str, list[str]]:
    """A profile may mark at other thresholds than it drops at. The prefix, and who has them."""
    for prefix in ("ecn_", ""):
        given = [c for c in _marked(profile) if all(f"{prefix}{c}_{s}" in profile for s in _SIZES)]
        if given:
            break
    return prefix, given


def _with_change(profile: Row, change: Change) -> Row:
    """Only what decides marking is touched. `wred_green_enable` and its kin turn on drops."""
    row = dict(profile) or {"ecn": "ecn_all"} | {f"wred_{c}_enable": "false" for c in _COLOURS}
    if "green" not in (marked := _marked(row)):
        row["ecn"] = "ecn_all" if len(marked) == 2 else "_".join(["ecn", "green", *marked])
    prefix, given = _marking_fields(row)
    low, high, percent = change.whole()
    for colour in given or _marked(row):
        lower, upper = (f"{prefix}{colour}_{size}" for size in _SIZES)
        chance = f"ecn_{colour}_mark_probability"
        chance = chance if prefix or chance in row else f"{colour}_drop_probability"
        values = {lower: low, upper: high, chance: percent}
        row |= {field: str(value) for field, value in values.items() if value is not None}
        if parse(row[lower], whole=True) > parse(row[upper], whole=True):  # of another colour
            row[lower] = row[upper] = str(high if low is None else low)
    return row


def _statements(name: str, row: Row) -> Statements:
    return {("WRED_PROFILE", name, field): value for field, value in row.items() if field}
