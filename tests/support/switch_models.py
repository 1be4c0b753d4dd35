"""Switches as plain data that take the commands of a plan. They share no code with the readers."""

import json
import re
import shlex
from functools import partial

from difffabric import Scenario, Traffic
from difffabric.control.knobs import THRESHOLDS
from difffabric.engine.build import per_port
from difffabric.fabric import leaf_spine, star
from difffabric.formats.settings import adopt


def commands(text, mark="#"):
    lines = [line for line in text.splitlines() if line.strip() not in ("", "set -e")]
    return [line for line in lines if not line.lstrip().startswith(mark)]


class Sonic:
    def __init__(self, text):
        self.state = json.loads(text)

    def run(self, files):
        (script,) = (text for name, text in files.items() if name.endswith(".sh"))
        for words in map(shlex.split, commands(script)):
            if words[1:3] == ["config", "load"]:
                for table, rows in json.loads(files[words[-1].rpartition("/")[2]]).items():
                    for key, row in rows.items():
                        self.state.setdefault(table, {}).setdefault(key, {}).update(row)
            elif words[1] == "sonic-db-cli":
                table, key = words[4].split("|", 1)
                if words[3] == "del":
                    assert table != "WRED_PROFILE" or f"'{key}'" not in str(self.state["QUEUE"])
                    del self.state[table][key]
                else:
                    del self.state[table][key][words[5]]

    def text(self):
        return json.dumps(self.state)


class Flat:
    """NVUE and Junos: a set of lines. Setting a leaf replaces its value, but a list grows."""

    LEAVES = "min-threshold|max-threshold|probability|ecn|profile|scheduler|scheduler-map"
    LEAVES += "|bw-percent|percent"

    def __init__(self, text, add, remove):
        self.state, self.add, self.remove = set(), add, remove
        self.run({"": text})

    def run(self, files):
        for line in commands(*files.values()):
            if line.startswith(self.remove):
                path = line.removeprefix(self.remove) + " "
                gone = {each for each in self.state if f"{each} ".startswith(path)}
                assert gone, line
                self.state -= gone
            elif line.startswith(self.add):
                line = line.removeprefix(self.add)
                if leaf := re.fullmatch(rf"(.* (?:{self.LEAVES}) )\S+", line):
                    self.state -= {each for each in self.state if each.startswith(leaf[1])}
                self.state.add(line)

    def text(self):
        return "\n".join(self.add + line for line in sorted(self.state))


class Modes:
    """EOS and NX-OS: nested dicts of lines."""

    SINGLE = r"random-detect (ecn )?minimum|service-policy type queuing output|bandwidth"

    def __init__(self, text):
        self.tree = {}
        self.run({"": text}, typed=False)

    def run(self, files, typed=True):
        stack = [(-1, self.tree)]
        for line in commands(*files.values(), mark="!"):
            depth, words = len(line) - len(line.lstrip()), line.strip()
            if words.startswith(("configure", "commit", "end")):
                continue
            stack = [each for each in stack if each[0] < depth]
            mode = stack[-1][1]
            if typed and words.startswith("no "):
                (gone,) = (each for each in mode if f"{each} ".startswith(words[3:] + " "))
                del mode[gone]
                if gone.startswith("policy-map"):
                    assert gone.split()[-1] not in self.text().split()
                continue
            if single := re.match(self.SINGLE, words):
                for each in [each for each in mode if each.startswith(single[0])]:
                    del mode[each]
                if typed and words.startswith("service-policy"):
                    assert f"policy-map type queuing {words.split()[-1]}" in self.tree
            stack.append((depth, mode.setdefault(words, {})))

    @property
    def state(self):
        return json.loads(json.dumps(self.tree))

    def text(self, tree=None, depth=0):
        items = (self.tree if tree is None else tree).items()
        return "".join(f"{'  ' * depth}{line}\n{self.text(own, depth + 1)}" for line, own in items)


# Each is leaf0, with hosts on its first two ports and a faster uplink on the third. It marks
# from 200 KB to 1,000 KB, up to 10%, on lossless queue 3 and on lossy queue 0.
PROFILE = {"green_min_threshold": "200000", "green_max_threshold": "1000000", "ecn": "ecn_all"}
SONIC = {
    "DEVICE_METADATA": {"localhost": {"hostname": "leaf0"}},
    "PORT": {f"Ethernet{i}": {"speed": "400000" if i == 3 else "100000"} for i in (1, 2, 3)},
    "PORT_QOS_MAP": {f"Ethernet{i}": {"pfc_enable": "3"} for i in (1, 2, 3)},
    "QUEUE": {f"Ethernet{i}|{q}": {"wred_profile": "ALL"} for i in (1, 2, 3) for q in (0, 3)},
    "WRED_PROFILE": {"ALL": PROFILE | {"green_drop_probability": "10"}},
}
CUMULUS = """nv set system hostname leaf0
nv set qos roce mode lossless
nv set interface swp1 type swp
nv set qos congestion-control default-global traffic-class 3 min-threshold 200000
nv set qos congestion-control default-global traffic-class 3 max-threshold 1000000
nv set qos congestion-control default-global traffic-class 3 probability 10
"""
MARKING = "minimum-threshold 200 kbytes maximum-threshold 1 mbytes"
EOS = f"""hostname leaf0
qos profile roce
   priority-flow-control on
   priority-flow-control priority 3 no-drop
   tx-queue 0
      random-detect ecn {MARKING} max-mark-probability 10
   !
   tx-queue 3
      bandwidth percent 90
      random-detect ecn {MARKING} max-mark-probability 10 weight 0
""" + "".join(f"interface Ethernet{i}\n   service-profile roce\n" for i in (1, 2, 3))
NXOS = f"""hostname leaf0
policy-map type network-qos net
  class type network-qos c-8q-nq3
    pause buffer-size 200000 pause-threshold 90000 resume-threshold 80000 pfc-cos 3
policy-map type queuing out
  class type queuing c-out-8q-q-default
    random-detect {MARKING} drop-probability 10 weight 0 ecn
  class type queuing c-out-8q-q3
    bandwidth remaining percent 90
    random-detect {MARKING} drop-probability 10 weight 0 ecn
system qos
  service-policy type queuing output out
  service-policy type network-qos net
""" + "".join(f"interface Ethernet1/{i}\n  mtu 9216\n" for i in (1, 2, 3))
JUNOS = "set system host-name leaf0\n" + "".join(
    f"set class-of-service {line}\n"
    for line in (
        "drop-profiles dp interpolate fill-level [ 2 10 ]",
        "drop-profiles dp interpolate drop-probability [ 0 10 ]",
        "forwarding-classes class roce queue-num 3 no-loss",
        "interfaces et-* scheduler-map sm",
        "interfaces et-* congestion-notification-profile cnp",
        "scheduler-maps sm forwarding-class roce scheduler s",
        "scheduler-maps sm forwarding-class best-effort scheduler s",
        "schedulers s drop-profile-map loss-priority any protocol any drop-profile dp",
        "schedulers s explicit-congestion-notification",
    )
)
SWITCHES = {
    "sonic": (json.dumps(SONIC), "Ethernet{}", Sonic),
    "cumulus": (CUMULUS, "swp{}", partial(Flat, add="nv set ", remove="nv unset ")),
    "eos": (EOS, "Et{}", Modes),
    "nxos": (NXOS, "Ethernet1/{}", Modes),
    "junos": (JUNOS, "et-0/0/{}", partial(Flat, add="set ", remove="delete ")),
}
STAR = Scenario(star(3).replace(queue_bytes=1e7), Traffic.of(0, 1, 1))


def cabled(spelling):
    fabric = leaf_spine(2, 2, spines=1, gbps=100, uplink_gbps=400)
    nodes = fabric.port_node.tolist()
    names = (spelling.format(nodes[: port + 1].count(node)) for port, node in enumerate(nodes))
    return Scenario(fabric.replace(interfaces=tuple(names), queue_bytes=1e7), Traffic.of(0, 3, 1))


def running(folder, text, scenario=STAR, name="dump.txt"):
    (folder / name).write_text(text)
    return adopt(scenario, folder / name)


def thresholds(scenario):
    return [scenario.setting.to_dict()[name] for name in THRESHOLDS]


def running_all(folder, texts, scenario):
    for name, text in texts.items():
        (folder / name).write_text(text)
    return adopt(scenario, [folder / name for name in texts])


def at_switch(scenario, name, knob="kmin_kb"):
    """The knob at each port of a switch, as the engine gets it."""
    values, fabric = per_port(scenario, scenario.setting, spelled_out=True)[knob], scenario.fabric
    own = fabric.port_node == fabric.node_names.index(name)
    return [round(float(each), 3) for each in values[:-1][own]]


def sonic(**tables):
    """SONIC, with these rows in place of its own."""
    return json.dumps(SONIC | {name: SONIC.get(name, {}) | rows for name, rows in tables.items()})


def with_kmin(system, kb, name="leaf0"):
    """A system's configuration under another host name, marking from a multiple of 100 KB."""
    text = SWITCHES[system][0].replace("leaf0", name).replace("[ 2 10 ]", f"[ {kb // 100} 10 ]")
    return re.sub(r'(min-threshold |min_threshold": "|minimum-threshold )200', rf"\g<1>{kb}", text)
