"""NICs as plain data that take the commands of a plan. They share no code with the readers."""

import shlex


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [
        line
        for line in lines
        if line.strip() not in ("", "set -e") and not line.lstrip().startswith("#")
    ]


class Nics:
    """Values by device and parameter, for mlxconfig; or by path, for sysfs."""

    def __init__(self, values):
        self.state = dict(values)

    def run(self, files):
        for words in map(shlex.split, commands(*files.values())):
            if words[0] == "echo":
                changes = {words[3]: words[1]}
            else:
                assert words[:3] + words[4:5] == ["mlxconfig", "-y", "-d", "set"]
                changes = {(words[3], k): v for k, v in (pair.split("=") for pair in words[5:])}
            assert changes.keys() <= self.state.keys()
            self.state |= {key: int(value) for key, value in changes.items()}

    def text(self):
        lines = []
        for key, value in self.state.items():
            if isinstance(key, str):
                lines.append(f"{key}:{value}")
            else:
                lines += [f"Device: {key[0]}"] * (f"Device: {key[0]}" not in lines)
                lines.append(f"   {key[1]}  1  {value}  {value}")
        return "\n".join(lines)
