"""The commands that save, set and verify a ConnectX's parameters, by mlxconfig or in files."""

import re

from difffabric.errors import InputError
from difffabric.formats.devices.connectx.dump import DEBUGFS
from difffabric.formats.devices.plan import comment, quoted

Held = dict[tuple[str, int], dict[str, int]]  # parameters by device and port


def in_debugfs(device: str) -> bool:
    """There a device goes by its PCI address, which no interface can be named."""
    return re.fullmatch(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.\d+", device) is not None


def _folder(device: str) -> str:
    if "/" in device or not device.strip("."):
        raise InputError(f"{device!r} is no interface's name")
    if in_debugfs(device):
        return f"/sys/kernel/debug/mlx5/{device}/cc_params"
    return f"/sys/class/net/{device}/ecn"


def _path(device: str, parameter: str) -> str:
    point = "roce_np" if parameter == "min_time_between_cnps" else "roce_rp"
    file = DEBUGFS[parameter] if in_debugfs(device) else f"{point}/{parameter}"
    return quoted(f"{_folder(device)}/{file}")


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
            " \\\n  ".join([f"mlxconfig -y -d {quoted(device)} set", *pairs])
            for device, pairs in _pairs(changes).items()
        ]
    return [
        f"echo {value} > {_path(device, name)}"
        for (device, _), held in changes.items()
        for name, value in held.items()
    ]


def save_commands(tool: str, devices: list[str]) -> list[str]:
    """The server's name comes first, so that the dump says whose it is."""
    if tool == "sysfs":
        return ["uname -n", f"grep -r . {' '.join(quoted(_folder(each)) for each in devices)}"]
    names = " ".join(map(quoted, devices))
    return ["uname -n", f'for nic in {names}; do mlxconfig -e -d "$nic" q; done']


def verify_commands(tool: str, changes: Held) -> list[str]:
    if tool == "sysfs":
        return [
            f"grep -Hvx {value} {_path(device, name)}"
            for (device, _), held in changes.items()
            for name, value in held.items()
        ] + [comment("These print only the values that are wrong.")]
    return [
        line
        for device, pairs in _pairs(changes).items()
        for line in (
            f"mlxconfig -e -d {quoted(device)} q {' '.join(each.split('=')[0] for each in pairs)}",
            comment(f"After the reset, Current should read {' '.join(pairs)}"),
        )
    ]
