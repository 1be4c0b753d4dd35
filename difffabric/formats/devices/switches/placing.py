"""Which switch of a fabric a configuration is, and which of its ports are the fabric's."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from difffabric.errors import at
from difffabric.fabric.names import Devices
from difffabric.fabric.topology import Fabric, Kind
from difffabric.formats.devices.switches.switch import Switch


@dataclass(frozen=True, eq=False)
class Placed:
    switch: Switch
    node: int | None  # None if the fabric has no switch of its name
    ports: Sequence[int]  # that switch's, in the fabric
    cabled: dict[int, str]  # the configuration's name for each of those that the cabling names

    @property
    def file(self) -> str:
        return Path(self.switch.source).name

    @property
    def name(self) -> str:
        return self.switch.hostname or Path(self.switch.source).stem

    @cached_property
    def roce_ports(self) -> list[str]:
        """The ports in use that have PFC; failing those, the ones that mark; failing those, all."""
        switch = self.switch
        ports = [port for port in switch.ports() if switch.is_in_use(port)] or switch.ports()
        return (
            [port for port in ports if switch.lossless_queues(port)]
            or [port for port in ports if switch.marks(switch.queues(port)[0].place)]
            or ports
        )


def placed(switches: Sequence[Switch], fabric: Fabric) -> list[Placed]:
    """By host name, or else by the name of the file or its folder. Their order changes nothing."""
    nodes = {fabric.node_names[n]: n for n in np.flatnonzero(fabric.kind == Kind.SWITCH).tolist()}
    devices, ports_of, found = Devices(nodes), defaultdict(list), []
    for port in np.flatnonzero(fabric.marks).tolist():
        ports_of[fabric.port_node[port]].append(port)
    for switch in sorted(switches, key=lambda each: (each.hostname, each.source)):
        path = Path(switch.source)
        with at(path):
            names = map(devices.find, filter(None, (switch.hostname, path.stem, path.parent.name)))
            node = nodes.get(next(filter(None, names), ""))
        ports = [] if node is None else ports_of[node]
        interfaces = {port: fabric.interfaces[port] for port in ports if fabric.interfaces}
        own = {port: switch.own_name(name) for port, name in interfaces.items() if name}
        found.append(Placed(switch, node, ports, {k: v for k, v in own.items() if v}))
    return found
