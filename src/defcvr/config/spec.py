"""A class named by its import path, with its arguments: how settings and models refer to code."""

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
    """A backbone, a correction or a schedule that is yet to be built.

    Attributes:
        group: The config group that it came from, for error messages.
        arguments: The keyword-only arguments of the class.
    """

    group: str
    target: str
    arguments: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, group: str, config: Mapping[str, Any]) -> "ComponentSpec":
        """From a config in Hydra's form: `_target_` beside the arguments."""
        arguments = dict(config)
        if "_target_" not in arguments:
            raise DefcvrError(f"The {group} config needs a _target_: the import path of its class.")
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

    def check(self, base: type) -> dict[str, Any]:
        """The arguments, converted to the types that the class declares."""
        constructor = self.resolve(base).__init__  # type: ignore[misc]
        parameters = inspect.signature(constructor).parameters.values()
        known = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        for name in self.arguments.keys() - known.keys():
            hint = suggest(name, known) if known else "It takes none."
            raise DefcvrError(f"There is no setting '{self.group}.{name}'. {hint}")
        for name, parameter in known.items():
            if parameter.default is parameter.empty and name not in self.arguments:
                raise DefcvrError(f"'{self.target}' needs the setting {self.group}.{name}.")
        return checked(constructor, self.arguments, f"{self.group}.")

    def build(self, base: type[Built], *context: Any) -> Built:
        return self.resolve(base)(*context, **self.check(base))
