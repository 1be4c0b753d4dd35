"""Small fabrics whose NICs have names, and dumps for them."""

from difffabric import Scenario, Traffic
from difffabric.formats.cabling import read_cabling
from difffabric.formats.settings import adopt


def cabled(folder, nics=("mlx5_0",), servers=("gpu1", "gpu2", "gpu3", "gpu4")):
    ends = [(server, nic) for server in servers for nic in nics]
    rows = [
        f"leaf,swp{i},{server},{nic},100G,switch,server" for i, (server, nic) in enumerate(ends)
    ]
    path = folder / "cables.csv"
    path.write_text("\n".join(["device,port,peer,peer_port,speed,role,peer_role", *rows]))
    return Scenario(read_cabling(path), Traffic.of(0, len(ends) - 1, 1e6))


def query(device="mlx5_0", **rows):
    """As `mlxconfig -e q` prints it."""
    lines = [f"        {name:36}0   {value}   {value}" for name, value in rows.items()]
    return "\n".join(["Device #1:", "----------", f"Device:      {device}", *lines, ""])


def timer(us, device="mlx5_0", **rows):
    return query(device, RPG_TIME_RESET_P1=us, **rows)


def saved(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return [folder / name for name in files]


def running(scenario, folder, files):
    return adopt(scenario, saved(folder, {"nics.txt": files} if isinstance(files, str) else files))
