"""Every key, as the union of the components' own dataclasses."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from elasticrl import registry
from elasticrl.algorithms.config import RMSPROP_KEYS, ActorCriticConfig, PpoConfig
from elasticrl.cluster.config import ClusterConfig
from elasticrl.config.overrides import as_words
from elasticrl.config.peer import PeerConfig
from elasticrl.config.schedules import check_schedules
from elasticrl.envs.config import EnvConfig, TaskListConfig, task_names
from elasticrl.errors import UserError
from elasticrl.models.config import ModelConfig
from elasticrl.privacy import FROM_ENVIRONMENT, Place, by_place, disguised, replaced
from elasticrl.reporting.config import ReportingConfig
from elasticrl.run.config import CheckpointConfig
from elasticrl.settings import LOCAL, Role, roles_of

#: By kind and name.
Components = Mapping[tuple[str, str], Any]
#: What every run uses.
CORE = (
    ModelConfig,
    ActorCriticConfig,
    TaskListConfig,
    PeerConfig,
    CheckpointConfig,
    ClusterConfig,
    ReportingConfig,
)


class Reference(NamedTuple):
    """A setting that comes from an environment variable."""

    written: str
    #: The same as `written`, in stored settings whose variables have not been read.
    value: Any
    fingerprint: str


class Doubts(NamedTuple):
    """The settings of someone else's checkpoint that the user has not vouched for."""

    source: object = None
    values: Mapping[str, Any] = MappingProxyType({})


def settings_of(component: Any) -> type | None:
    found = getattr(getattr(component, "func", component), "Settings", None)  # of a partial too
    return found if isinstance(found, type) else None


def without_ancestors(classes: Sequence[type]) -> list[type]:
    return [each for each in classes if not any(each in other.__mro__[1:] for other in classes)]


@dataclass
class UnusedConfig:
    """Keys of hihack's config that do nothing in its own trainer, and nothing here either."""

    default_role = LOCAL

    #: A label for the logged config.
    exp_point: str = "point-A"
    #: A label for the logged config.
    exp_set: str = "experiment-set"
    #: Not used.
    dataset_reset: int = 0
    #: Not used: see `rms_reward_norm`.
    normalize_reward: bool = False
    #: Not used: a hard Gumbel-softmax draw is the same at any temperature.
    gumbel_softmax_tau: float = 1.0


# A released command line may set any built-in component's keys, whether it is in use or not.
_built_in = [point.load() for point in registry.built_in("settings")]
_BuiltIn: Any = dataclasses.make_dataclass(
    "BuiltIn", [], bases=tuple(without_ancestors([UnusedConfig, *_built_in, PpoConfig, *CORE]))
)


@dataclass
class Config(_BuiltIn):
    """A settings class may define any of these methods. Each is called with the whole config.

    `check()` raises UserError for an impossible value. `also_agreed()` lists further keys that
    peers must share. `implied_components()` lists the (kind, name) that its keys switch on.
    `prepare_model(model, is_resumed)` runs before training. `other_policies()` lists the keys
    through which the run learns from another policy.
    """

    env: EnvConfig = field(default_factory=EnvConfig)

    #: The components that are not built in; and those of them that were passed as objects.
    outside: ClassVar[Components] = MappingProxyType({})
    given: ClassVar[Components] = MappingProxyType({})
    usual_roles: ClassVar[Mapping[type, Role]] = MappingProxyType({})
    references: ClassVar[Mapping[Place, Reference]] = MappingProxyType({})
    doubts: ClassVar[Doubts] = Doubts()

    def changed(self, **changes: Any) -> "Config":
        """A copy with other values."""
        return dataclasses.replace(self, **changes)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy with all of these, which are as `dataclasses.asdict` gives them."""
        new = copy.copy(self)
        for key, value in values.items():
            setattr(new, key, EnvConfig(**value) if key == "env" else value)
        return new

    def extended(self, **attributes: Any) -> "Config":
        """A copy with other class attributes, which its own copies keep."""
        new = copy.copy(self)
        new.__class__ = type("Config", (type(self),), attributes)
        return new

    def require_trust(self, *keys: str) -> None:
        """Raises UserError if any of these settings is in doubt; with none, if any at all is."""
        source, doubts = self.doubts
        if named := {k: v for k, v in doubts.items() if not keys or k.partition(".")[0] in keys}:
            raise UserError(
                f"{source} may be someone else's, and names code or files that could do harm. "
                "Nothing of that was run. If you trust it, give these settings yourself: "
                f"{as_words(named)}"
            )

    def ask_each(self, method: str, *arguments: Any) -> list[Any]:
        """Call it on each settings class that defines it, and join the lists that they return."""
        parts = (each for each in reversed(type(self).__mro__) if not issubclass(each, Config))
        answers = [vars(each)[method](self, *arguments) for each in parts if method in vars(each)]
        return [item for answer in answers if isinstance(answer, list | tuple) for item in answer]

    def component(self, kind: str, name: str) -> Any:
        self.require_trust(registry.KEYS[kind].partition(".")[0])
        return self.outside.get((kind, name)) or registry.load(kind, name)

    def learning_components(self) -> Iterator[tuple[str, str]]:
        """The kind and the name of the algorithm, and then of each add-on."""
        implied = self.ask_each("implied_components")
        yield next(
            (each for each in implied if each[0] == "algorithms"), ("algorithms", self.algorithm)
        )
        named = [
            *(each for each in implied if each[0] == "addons"),
            *(("addons", n) for n in self.addons),
        ]
        yield from dict.fromkeys(named)

    def model_builder(self) -> Any:
        """An algorithm may have its own idea of `model=auto`."""
        if self.model == "auto":
            with contextlib.suppress(UserError):  # a policy plays without its algorithm
                algorithm = self.component("algorithms", self.algorithm)
                if own := getattr(algorithm, "auto_model", None):
                    return own
        return self.component("models", self.model)

    def updates_are_built_in(self) -> bool:
        """Whether no one else's code runs while the weights change."""
        named = (("algorithms", self.algorithm), ("optimizers", self.optimizer))
        return all(registry.is_built_in(*each) for each in named)

    def algorithm_is(self, name: str) -> bool:
        """Or derives from it. A built-in one is not imported to find that out."""
        own = self.outside.get(("algorithms", self.algorithm))
        own = getattr(own, "func", own)
        is_derived = isinstance(own, type) and issubclass(own, registry.load("algorithms", name))
        return is_derived or self.algorithm == name

    def check(self) -> None:
        self._check_names()
        self.check_values()
        check_schedules(self)

    def check_values(self) -> None:
        """Enough for playing, which needs no algorithm, add-on or optimizer."""
        self.ask_each("check")
        self.env.check()
        if not self.rotate_tasks and len(self.tasks or ()) > self.num_envs:
            raise UserError(
                f"{self.num_envs} environments cannot each keep to one task and play them all. "
                "Raise actor_batch_size, or set rotate_tasks=true."
            )
        if self.swarm_states > self.num_envs:
            raise UserError(f"swarm_states cannot be above the {self.num_envs} environments.")
        if self.swarm_states and self.env.vectorized:
            raise UserError("Swarming moves single environments: set env.vectorized=false.")
        if self.virtual_batch_exact and self.virtual_batch_size % self.batch_size:
            raise UserError(
                f"With virtual_batch_exact, virtual_batch_size ({self.virtual_batch_size}) must be "
                f"a multiple of batch_size ({self.batch_size})."
            )
        if isinstance(self.num_actor_cpus, int) and self.num_actor_cpus > self.actor_batch_size:
            raise UserError(
                f"num_actor_cpus ({self.num_actor_cpus}) is more than the {self.actor_batch_size} "
                "environments that they would share. Lower it, or raise actor_batch_size."
            )

    def to_flags(self) -> dict[str, Any]:
        """Plain data, as a checkpoint stores it: with no value of an environment variable."""
        flags = dataclasses.asdict(self)
        values = by_place(flags) if self.references else {}
        kept = {at: each for at, each in self.references.items() if values.get(at) == each.value}
        if not kept:
            return flags
        flags = replaced(flags, lambda at, value: kept[at].written if at in kept else value)
        return flags | {FROM_ENVIRONMENT: [[list(at), kept[at].fingerprint] for at in kept]}

    def roles(self) -> dict[str, Role]:
        return {
            key: role
            for key, role in roles_of(type(self), self.usual_roles).items()
            if key != "env"
        }

    def paths(self) -> dict[str, str]:
        """The settings that name a file or a folder, where they are set."""
        keys = (key for key, role in self.roles().items() if role.path)
        return {key: getattr(self, key) for key in keys if getattr(self, key)}

    def naming(self) -> dict[str, Any]:
        """What makes it this experiment and no other."""
        names = {"env.name": self.env.name, "model": self.model}
        return names | {"algorithm": next(self.learning_components())[1], "seed": self.seed}

    def task_keys(self) -> set[str]:
        """Those that may change what an episode's return is."""
        keys = {"env", "tasks"}
        for name in (self.env.name, *filter(None, task_names(self.tasks))):
            point = registry.registered("environments", name)
            family = self.outside.get(("environments", name)) or (point and point.load())
            keys |= getattr(settings_of(family), "__dataclass_fields__", {}).keys()
        return keys

    def update_settings(
        self, also: Sequence[str] = (), hidden: Collection[Place] = ()
    ) -> dict[str, Any]:
        """What shapes an update, and so must be the same on every peer of a group; and `also`.

        Secrets, values of environment variables and whatever is `hidden` are fingerprints.
        """
        keys = {key for key, role in self.roles().items() if role.agree}
        keys |= {*self.ask_each("also_agreed"), *also}
        if self.virtual_batch_exact:  # otherwise gradients are weighted, and may differ in size
            keys.add("batch_size")
        flags = disguised(self.to_flags(), hidden)
        settings = {key: _comparable(flags.get(key)) for key in sorted(keys)}
        kwargs = flags["env"]["kwargs"]  # a variable may have given all of them at once
        env = flags["env"] | {"kwargs": kwargs if isinstance(kwargs, dict) else {"*": kwargs}}
        return settings | EnvConfig(**env).identity()

    def model_settings(self) -> dict[str, Any]:
        """What builds the model: the settings that a warm start takes from its checkpoint."""
        roles = self.roles().items()
        return {
            key: getattr(self, key) for key, role in roles if role.builds_model and not role.path
        }

    def unused_keys_set(self) -> list[str]:
        """Those that were given another value, as if they did something."""
        keys = [each.name for each in dataclasses.fields(UnusedConfig)]
        keys += RMSPROP_KEYS if self.optimizer != "rmsprop" else ()
        changed = (key for key in keys if getattr(self, key) != getattr(Config, key))
        return [key for key in changed if not key.startswith("exp_")]

    def _check_names(self) -> None:
        if len(set(self.addons)) < len(self.addons):
            raise UserError(f"addons names one twice: {', '.join(self.addons)}.")
        named = [
            ("models", self.model),
            ("algorithms", self.algorithm),
            ("optimizers", self.optimizer),
        ]
        for kind, name in (*named, *(("addons", name) for name in self.addons)):
            if ":" not in name and not registry.registered(kind, name):
                registry.load(kind, name)  # which says what there is


def _comparable(value: Any) -> Any:
    """Peers compare settings as the network gives them back, with lists for tuples."""
    return json.loads(json.dumps(value)) if isinstance(value, tuple | dict) else value
