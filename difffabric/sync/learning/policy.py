"""A learned policy, and its file: the Q-network's weights and a note of what they belong to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from difffabric.array_files import filled, packed, unpacked
from difffabric.errors import InputError, at
from difffabric.files import PathLike, read_bytes
from difffabric.sync.env.cluster import MAX_WORKERS
from difffabric.sync.env.ledger import Decision, Ledger
from difffabric.sync.env.protocols import NAMES, LocalRule, Protocol, WeightRule
from difffabric.sync.learning import rlp, stored
from difffabric.sync.learning.actions import Action, Actions
from difffabric.sync.learning.agent import Agent, QNetwork, push_features, run_features
from difffabric.sync.server import Server
from difffabric.writing import write_bytes

FILE = "policy.safetensors"
BUNDLED = Path(__file__).with_name("general.safetensors")
_BASELINE_NUMBERS = ("parameter", "spares", "rate_factor")
# By the names that files give them.
_PARTS: dict[str, dict[str, Any]] = {
    "features": {
        "run": run_features,
        "q-lambda": push_features,
        "rlp": rlp.features,
        "default": stored.features,
    },
    "q_network": {
        "monte-carlo": QNetwork,
        "rlp": rlp.QNetwork,
        "q-lambda": stored.ParabolicNetwork,
        "default": stored.DuellingNetwork,
    },
}


class Policy(eqx.Module):
    """Called with a `Ledger`, it gives the `Decision` that its Q-network values most."""

    params: PyTree
    agent: Agent = eqx.field(static=True)
    workers: int = eqx.field(static=True)  # in training; it serves any number
    learning_rate: float = 0.16  # in training; `server` assumes it unless told another
    baseline: Protocol | None = None  # that its actions adjust, or keep near

    def __call__(self, ledger: Ledger) -> Decision:
        return self.agent.decide(self.params, self.baseline_for(ledger.workers), ledger)

    def baseline_for(self, workers: int) -> Protocol | None:
        return self.baseline and self.baseline.for_workers(self.workers, workers)

    def server(
        self,
        workers: int,
        start_ms: float = 0.0,
        *,
        learning_rate: float | None = None,
        **options: Any,
    ) -> Server:
        """The policy for a real parameter server, whose workers all began at `start_ms`.

        The other options are those of `Server`.
        """
        rate = float(self.learning_rate) if learning_rate is None else learning_rate
        return Server(self, workers, start_ms, learning_rate=rate, **options)

    def save(self, path: PathLike, force: bool = False) -> Path:
        """Write it to a folder, or to a `.safetensors` file."""
        write_bytes(file := _file(path), self.to_bytes(), force)
        return file

    def to_bytes(self) -> bytes:
        """What its file holds."""
        actions = self.agent.actions
        plain = [[each.release, each.weight] for each in actions if isinstance(each, Action)]
        about: dict[str, Any] = {
            "workers": self.workers,
            "learning_rate": float(self.learning_rate),
            "features": _name_of("features", self.agent),
            "q_network": _name_of("q_network", self.agent),
            "actions": plain if len(plain) == len(actions) else None,
        }
        if self.agent.adjusts:
            about["actions"] = "adjustments"
        if baseline := self.baseline:
            about["baseline"] = {
                "local": baseline.local and _numbers(baseline.local),
                "protocol": baseline.name,
                "spacing": None
                if baseline.spacing is None
                else np.asarray(baseline.spacing).item(),
                "weights": _numbers(baseline.weights),
                **{name: float(getattr(baseline, name)) for name in _BASELINE_NUMBERS},
            }
        return packed("policy", self.params, **about)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        features: Callable | None = None,
        actions: Actions | None = None,
        q_network: Callable | None = None,
    ) -> Self:
        """From a folder or a file; or the bundled one, by its name, `general`.

        The file holds no code: a policy with functions of your own needs them again here.
        """
        file = BUNDLED if str(path) == BUNDLED.stem and not _file(path).exists() else _file(path)
        with at(file):
            if not file.is_file():
                raise InputError("no such file; `difffabric sync train --out DIR` writes a policy")
            arrays, about = unpacked("policy", read_bytes(file))
            agent, workers, rate, baseline = _described(about, features, actions, q_network)
            shapes = jax.eval_shape(lambda key: agent.init(key, workers), jax.random.key(0))
            if not all(np.isfinite(each).all() for each in arrays.values()):
                raise InputError("some weights are not finite; train the policy again")
            return cls(filled(shapes, arrays), agent, workers, rate, baseline)


def _file(path: PathLike) -> Path:
    path = Path(path)
    return path if path.suffix == ".safetensors" or path.is_file() else path / FILE


def _name_of(part: str, agent: Agent) -> str | None:
    same = (name for name, each in _PARTS[part].items() if each is getattr(agent, part))
    return next(same, None)


def _described(about: dict[str, Any], *given: Any) -> tuple[Agent, int, float, Protocol | None]:
    try:
        adjusts = about["actions"] == "adjustments"
        baseline = _baseline(about["baseline"]) if adjusts or "baseline" in about else None
        listed = () if adjusts else [Action(a, float(b)) for a, b in about["actions"] or ()]
        named = {
            "features": about["features"] and _PARTS["features"][about["features"]],
            "actions": baseline.adjustments if baseline and adjusts else listed,
            "q_network": about["q_network"] and _PARTS["q_network"][about["q_network"]],
        }
        workers = min(max(int(about["workers"]), 1), MAX_WORKERS)
        rate = float(about.get("learning_rate", Policy.learning_rate))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError("its description is damaged; train the policy again") from None
    parts: dict[str, Any] = {
        part: mine or named[part] for part, mine in zip(named, given, strict=True)
    }
    for part, value in parts.items():
        if not value:
            raise InputError(f"it was trained with its own {part}: pass {part}= to Policy.load")
    if (agent := Agent(**parts)).adjusts != adjusts:
        raise InputError("it was trained with other actions; leave out actions=")
    return agent, workers, rate, baseline


def _numbers(rule: WeightRule | LocalRule) -> dict[str, float]:
    return {name: float(value) for name, value in rule._asdict().items()}


def _baseline(about: dict[str, Any]) -> Protocol:
    def rule(kind: Any, numbers: dict[str, Any] | None) -> Any:
        return numbers and kind(**{name: float(value) for name, value in numbers.items()})

    rules = {
        "weights": rule(WeightRule, about["weights"]),
        "local": rule(LocalRule, about.get("local")),
    }
    numbers: dict[str, Any] = {name: float(about[name]) for name in _BASELINE_NUMBERS}
    numbers["spacing"] = None if about.get("spacing") is None else float(about["spacing"])
    return Protocol(NAMES.index(about["protocol"]), **rules, **numbers)
