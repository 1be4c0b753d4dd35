"""Devices as plain data that take the commands of a plan. They share no code with the readers."""

import json
import re
import shlex


def commands(text, mark="#"):
    lines = text.replace("\\\n", " ").splitlines()
    return [
        line
        for line in lines
        if line.strip() not in ("", "set -e") and not line.lstrip().startswith(mark)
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


class Sonic:
    def __init__(self, text):
        self.state = json.loads(text)

    def run(self, files):
        (script,) = (text for name, text in files.items() if name.endswith(".sh"))
        for words in map(shlex.split, commands(script)):
            if words[1:3] == ["config", "load"]:
                for table, rows in json.loads(files[words[-1]]).items():
                    for key, row in rows.items():
                        self.state.setdefault(table, {}).setdefault(key, {}).update(row)
            elif words[1] == "sonic-db-cli":
                table, key = words[4].split("|", 1)
                if words[3] == "del":
                    assert table != "WRED_PROFILE" or key not in str(self.state["QUEUE"])
                    del self.state[table][key]
                else:
                    del self.state[table][key][words[5]]

    def text(self):
        return json.dumps(self.state)


class Flat:
    """NVUE and Junos: a set of lines. Setting a leaf replaces its value, but a list grows."""

    LEAVES = "min-threshold|max-threshold|probability|ecn|profile|scheduler|scheduler-map"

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

    SINGLE = r"random-detect (ecn )?minimum|service-policy type queuing output"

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
                    assert gone.split()[-1] not in self.text()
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
