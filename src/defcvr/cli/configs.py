"""A run's `.hydra/` folder.

Hydra would write it before the command starts, over an earlier run's. So `hydra.output_subdir` is
null as far as Hydra knows, and these files are saved together with the results.
"""

from pathlib import Path

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from defcvr.cli.arguments import OUTPUT_SUBDIR
from defcvr.errors import DefcvrError


def subdir(hydra: HydraConf) -> str | None:
    """Where the user wants the files, if anywhere."""
    given = [o.partition("=")[2] for o in hydra.overrides.hydra if OUTPUT_SUBDIR.match(o)]
    name = given[0].strip("'\"") if given else ".hydra"
    # A config of the user's own may have set it, and Hydra has then written them.
    if name == "null" or hydra.output_subdir:
        return None
    if Path(name).is_absolute() or ".." in Path(name).parts or not Path(name).parts:
        raise DefcvrError(f"hydra.output_subdir={name} must name a folder within the run's.")
    return Path(name).as_posix()


def files(config: DictConfig) -> dict[str, str]:
    """The text of each file of the running job, by its path within the run's folder."""
    hydra = HydraConfig.get()
    if (folder := subdir(hydra)) is None:
        return {}
    contents = {
        "config": config,
        "hydra": HydraConfig.instance().cfg,
        "overrides": hydra.overrides.task,
    }
    return {f"{folder}/{name}.yaml": OmegaConf.to_yaml(value) for name, value in contents.items()}
