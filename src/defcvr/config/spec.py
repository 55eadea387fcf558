"""A class named by its import path, with its arguments: how settings refer to code."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, TypeVar

from defcvr.config.settings import checked
from defcvr.errors import DefcvrError, suggest

Built = TypeVar("Built")


@dataclass(frozen=True)
class ComponentSpec:
    """A backbone, a correction, an estimator or a callback that is yet to be built.

    Attributes:
        group: Where its settings stand in the config, for error messages.
        target: The import path of its class.
    """

    group: str
    target: str
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, group: str, config: Mapping[str, Any]) -> "ComponentSpec":
        """From a config in Hydra's form: `_target_` beside the arguments."""
        if not isinstance(config, Mapping) or "_target_" not in config:
            raise DefcvrError(f"The {group} config needs a _target_: the import path of its class.")
        arguments = dict(config)
        return cls(group, arguments.pop("_target_"), arguments)

    def config(self) -> dict[str, Any]:
        return {"_target_": self.target, **self.arguments}

    def resolve(self, base: type[Built]) -> type[Built]:
        """The class. It must derive from `base`, so that a stored name cannot call anything."""
        try:
            found = resolve_name(self.target)
        except (ImportError, AttributeError, ValueError) as error:
            raise DefcvrError(
                f"The {self.group} '{self.target}' cannot be imported ({error}). Check the name, "
                "and pass the folder that holds its module with --config-dir or PYTHONPATH."
            ) from None
        if not (isinstance(found, type) and issubclass(found, base)):
            raise DefcvrError(f"The {self.group} '{self.target}' must derive from {base.__name__}.")
        return found

    def build(self, base: type[Built], *context: Any) -> Built:
        """A component of ours: it takes `context`, then keywords whose type hints are checked."""
        return self.build_as(self.resolve(base), *context)

    def build_as(self, kind: type[Built], *context: Any) -> Built:
        """Likewise, with another class than the target."""
        parameters = inspect.signature(kind.__init__).parameters.values()
        self._check_names({p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY})
        return kind(*context, **checked(kind.__init__, self.arguments, f"{self.group}."))

    def build_stock(self, base: type[Built], **context: Any) -> Built:
        """A class that knows nothing of defcvr, such as a plain module or a Lightning callback.

        An argument with a `_target_` of its own is built too, if it is of the same kind.
        """
        kind = self.resolve(base)
        parameters = dict(inspect.signature(kind).parameters)
        if not any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values()):
            self._check_names({name: p for name, p in parameters.items() if name not in context})
        arguments = dict(self.arguments)
        for name, value in arguments.items():
            if isinstance(value, Mapping) and "_target_" in value:
                arguments[name] = self.of(f"{self.group}.{name}", value).build_stock(base)
        try:
            return kind(**context | arguments)
        except Exception as error:  # Each library refuses bad settings in its own way.
            raise DefcvrError(
                f"The {self.group} '{self.target}' cannot be built with "
                f"{', '.join([*context, *arguments]) or 'no settings'}: {error}"
            ) from error

    def _check_names(self, known: Mapping[str, inspect.Parameter]) -> None:
        if unknown := [name for name in self.arguments if name not in known]:
            hint = suggest(unknown[0], known) if known else "It takes none."
            raise DefcvrError(f"There is no setting '{self.group}.{unknown[0]}'. {hint}")
        for name, parameter in known.items():
            if parameter.default is parameter.empty and name not in self.arguments:
                raise DefcvrError(f"'{self.target}' needs the setting {self.group}.{name}.")
