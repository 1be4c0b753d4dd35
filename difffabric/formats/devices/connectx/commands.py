"""The commands that save, set and verify a ConnectX's parameters, by mlxconfig or sysfs."""

from shlex import quote

from difffabric.formats.devices.connectx.dump import Port
from difffabric.formats.devices.plan import comment

Held = dict[Port, dict[str, int]]  # parameters by port


def _path(interface: str, parameter: str) -> str:
    point = "roce_np" if parameter == "min_time_between_cnps" else "roce_rp"
    return quote(f"/sys/class/net/{interface}/ecn/{point}/{parameter}")


def _pairs(changes: Held) -> dict[str, list[str]]:
    """mlxconfig's `NAME_P1=VALUE` for each device that has any."""
    pairs: dict[str, list[str]] = {}
    for (device, number), held in changes.items():
        for name, value in held.items():
            pairs.setdefault(device, []).append(f"{name.upper()}_P{number}={value}")
    return pairs


def set_commands(tool: str, changes: Held) -> list[str]:
    if not any(changes.values()):
        return [comment("Nothing to change.")]
    if tool == "mlxconfig":
        return [
            " \\\n  ".join([f"mlxconfig -y -d {quote(device)} set", *pairs])
            for device, pairs in _pairs(changes).items()
        ]
    return [
        f"echo {value} > {_path(port.device, name)}"
        for port, held in changes.items()
        for name, value in held.items()
    ]


def save_commands(tool: str, devices: list[str]) -> list[str]:
    names = " ".join(map(quote, devices))
    if tool == "mlxconfig":
        return [f'for nic in {names}; do mlxconfig -e -d "$nic" q; done > nics.txt']
    folders = '/sys/class/net/"$nic"/ecn/roce_[rn]p'
    return [f"for nic in {names}; do grep -r . {folders}; done > nics.txt"]


def verify_commands(tool: str, changes: Held) -> list[str]:
    if tool == "sysfs":
        return [
            f"grep -qx {value} {_path(port.device, name)} || echo {quote(f'{port.device} {name}')}"
            for port, held in changes.items()
            for name, value in held.items()
        ] + [comment("These print only the values that are wrong.")]
    return [
        line
        for device, pairs in _pairs(changes).items()
        for line in (
            f"mlxconfig -e -d {quote(device)} q {' '.join(each.split('=')[0] for each in pairs)}",
            comment(f"After the reset, Current should read {' '.join(pairs)}"),
        )
    ]
