"""The text of a Junos configuration, in braces or as `set` commands, as lines of words."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from difffabric.errors import InputError
from difffabric.formats.devices.switches.switch import Key

TOP = "class-of-service"
_WORD = re.compile(r'"(?:[^"\\\n]|\\.)*+"|[{};\[\]]|[^\s{};\[\]"]+')
_MAX_DEPTH = 64


def active_lines(text: str) -> Iterator[Key]:
    """Each active statement's words, from the top. Output of one section lacks its top."""
    text = re.sub(r"(?m)^[ \t]*+#.*|[ \t]##.*|(?<!\S)/\*(?:(?!\*/|/\*)[\s\S])*+\*/", "", text)
    if commands := re.findall(r"(?m)^[ \t]*+(set|deactivate)[ \t]+([^\n;]*+(?!;$).*)", text):
        found = [(verb, _bare(_WORD.findall(rest))) for verb, rest in commands]
        off = {words for verb, words in found if verb == "deactivate"}
        for _, words in found:
            if words and not any(words[:n] in off for n in range(min(len(words), _MAX_DEPTH) + 1)):
                yield words
        return
    top = [] if re.search(rf"{TOP}\s*\{{", text) else [TOP]
    stack: list[list[str]] = []
    for line in text.split("\n"):
        statement: list[str] = []
        for word in _WORD.findall(line):
            if word == "{":
                stack.append(statement)
            elif word == "}":
                del stack[-1:]
            elif word == ";" and statement:
                path = [*top, *(each for level in stack for each in level), *statement]
                if "inactive:" not in path:
                    yield _bare(path)
            if word in "{};":
                statement = []
            else:
                statement.append(word)
            if len(stack) > _MAX_DEPTH:
                raise InputError(f"braces are nested over {_MAX_DEPTH} deep, the limit")
    if stack:
        raise InputError("a brace is never closed; is the configuration cut short?")


def _bare(words: Sequence[str]) -> Key:
    return tuple(
        word.strip('"') for word in words if word not in ("[", "]", "protect:", "replace:")
    )


def applied_groups(lines: Sequence[Key]) -> Iterator[list[Key]]:
    """The lines that each group brings in. One applied deeper, or named first, comes first."""
    groups: dict[str, list[Key]] = defaultdict(list)
    applied: list[tuple[Key, str]] = []
    excepted: dict[str, list[Key]] = defaultdict(list)
    for words in lines:
        if words[0] == "groups" and words[2:]:
            groups[words[1]].append(words[2:])
        elif "apply-groups" in words:
            at = words.index("apply-groups")
            applied += [(words[:at], name) for name in words[at + 1 :]]
        elif "apply-groups-except" in words:
            at = words.index("apply-groups-except")
            for name in words[at + 1 :]:
                excepted[name].append(words[:at])
    present: dict[Key, dict[str, None]] = defaultdict(dict)
    for words in (*lines, *(each for _, name in applied for each in groups[name])):
        for depth in range(min(len(words), 6)):
            present[words[:depth]][words[depth]] = None
    for scope, name in sorted(applied, key=lambda each: len(each[0]), reverse=True):
        yield [
            words
            for each in groups[name]
            for words in _matching(each, scope, present)
            if not any(words[: len(path)] == path for path in excepted[name])
        ]


def _matching(words: Key, scope: Key, present: dict[Key, dict[str, None]]) -> list[Key]:
    """A group's statement within a scope. A wildcard, as `<et-*>`, stands for the names there."""
    paths: list[Key] = [()]
    for depth, word in enumerate(words):
        names = list(scope[depth : depth + 1])
        if re.fullmatch("<.*>", word):
            paths = [
                (*path, name)
                for path in paths
                for name in names or [*present.get(path, {})]
                if fnmatchcase(name, word[1:-1]) and not name.startswith(("<", "apply-groups"))
            ]
        else:
            paths = [(*path, word) for path in paths if names in ([], [word])]
    return paths
