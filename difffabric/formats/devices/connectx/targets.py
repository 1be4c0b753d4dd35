"""The devices and ports of a server that a plan names. One that might be another is refused."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from difffabric.errors import InputError
from difffabric.formats.devices.connectx.dump import Port, is_named
from difffabric.formats.devices.connectx.placing import Ports, matched, port_number, ports_in_use
from difffabric.formats.devices.plan import Target, some

# The RDMA devices of Linux's other drivers. `mlx4` is the ConnectX-3, which has other parameters.
_OTHER_MAKERS = (
    r"(?i)(bnxt|bng_re|irdma|i40iw|ice\d|ionic|efa|rdmap\d|erdma|qedr|cxgb|hns|mana|hfi1|qib"
    r"|ocrdma|usnic|vmw_pvrdma|rxe|siw|iwp\d|xsc|mlx4|mthca)"
)
_USABLE = {"mlxconfig": r"mlx5_\w+", "sysfs": r"(eth|en|rdma|roce|rail)\w*"}


class Change(NamedTuple):
    device: str
    number: int
    dumped: Port | None
    nics: Sequence[int]  # those of the server that it may be


def is_another_makers(name: str) -> bool:
    return re.match(_OTHER_MAKERS, name) is not None


def changes_of(
    tool: str, target: Target, interfaces: Sequence[str], cards: int, dumped: Ports
) -> tuple[list[Change], list[str]]:
    """The ports to change on a server with so many cards, and what is assumed of them."""
    devices, notes = _devices(tool, target, interfaces, cards, dumped)
    shown = dict.fromkeys(port.device for port in dumped)
    by_nic = matched(dumped, interfaces) if dumped else []
    is_lone = len(devices) == len(shown) == 1 and not is_named(*shown)
    changes = []
    for place, device in enumerate(devices):
        own = [port for port in dumped if is_lone or port.device == device]
        numbers: Sequence[int] = [1]  # in sysfs each port is an interface of its own
        if tool == "mlxconfig":
            numbers = target.ports or _numbers(device, own, dumped, interfaces, cards, notes)
        for number in numbers:
            port = next((each for each in own if each.number == number), None)
            nics = [i for i, name in enumerate(interfaces) if name == device]
            nics = nics or [i for i, ports in enumerate(by_nic) if port in ports]
            if not nics and not any(interfaces) and len(devices) == len(interfaces):
                nics = [place]
            changes.append(Change(device, number, port, nics or range(len(interfaces))))
    return changes, list(dict.fromkeys(notes))


def _devices(
    tool: str, target: Target, interfaces: Sequence[str], cards: int, dumped: Ports
) -> tuple[list[str], list[str]]:
    if given := target.devices if tool == "mlxconfig" else target.interfaces:
        return list(dict.fromkeys(given)), []
    cabled = [name for name in interfaces if re.fullmatch(_USABLE[tool], name)]
    shown = list(dict.fromkeys(port.device for port in dumped if is_named(port.device)))
    if any(port.is_debugfs for port in dumped):
        if not shown:
            raise InputError(
                f"{dumped[0].source} is of debugfs, and does not say of which device: dump with "
                "`grep -r . /sys/kernel/debug/mlx5/*/cc_params`, or pass its PCI address as "
                "--interface"
            )
        rest = [f"The dump shows {len(shown)} of {len(interfaces)} NICs, and only those change."]
        return shown, rest * (len(shown) < len(interfaces))
    # A dump may name the cabled NICs in another way, such as by their PCI addresses.
    is_other_way = not any(re.fullmatch(_USABLE[tool], name) for name in shown)
    is_whole = len(shown) <= len(interfaces) <= len(dumped)
    if cabled and not (shown and is_other_way and is_whole):
        return cabled, []
    count = cards if tool == "mlxconfig" else len(interfaces)
    if shown and (len(shown) >= count or is_whole):
        rest = [f"The dump has more NICs than the fabric: keep only those of {some(shown)} on it."]
        return shown, rest * (len(shown) > len(interfaces))
    second = [name for name in interfaces if port_number(name, ()) == 2]
    if second and tool == "mlxconfig":
        raise InputError(
            f"{second[0]} is a card's second port, and mlxconfig needs the card's own name: "
            "pass --device and --port, or give the server's dump as --current"
        )
    names = [f"{'mlx5_' if tool == 'mlxconfig' else 'eth'}{i}" for i in range(count)]
    return names, ["The NICs' names and ports are assumed: check them with ibdev2netdev."]


def _numbers(
    device: str, own: Ports, dumped: Ports, interfaces: Sequence[str], cards: int, notes: list[str]
) -> Sequence[int]:
    """mlxconfig's `_P1` is the card's first port, whichever of its devices names the card."""
    is_cabled = any(interfaces)
    if own and (not is_cabled or len(dumped) == len(interfaces)):
        return [port.number for port in own]
    if own and len(used := ports_in_use(own[0].device, dumped, interfaces)) == 1:
        return [used[0].number]
    if not is_cabled and cards < len(interfaces):
        return [1, 2]
    if not own and (number := port_number(device, dumped)):
        return [number]
    if not own and (notes or not device.startswith("mlx5_")):  # its very name is a guess, or opaque
        notes += ["The first port of each card is assumed."] * (not notes)
        return [1]
    raise InputError(
        f"{device} may be the first or the second port of its card: pass --port (twice, if both "
        "are cabled), or give `mlxconfig -e q` of all the server's devices as --current"
    )
