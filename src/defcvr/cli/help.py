"""What `defcvr COMMAND --help` shows. Hydra's own lists every config folder for every command."""

import textwrap

from omegaconf import OmegaConf

from defcvr.cli.arguments import config_folders
from defcvr.config import presets


def override(command: str, summary: str, arguments: list[str]) -> str:
    """The override that gives Hydra this command's template."""
    config = OmegaConf.load(presets.CONF / f"{command}.yaml")
    entries = OmegaConf.select(config, "defaults")
    groups = [
        key for entry in entries if not isinstance(entry, str) for key in entry if "/" not in key
    ]
    groups += ["grid"] * (command == "train")
    lines = [f"{summary}.", "", f"usage: defcvr {command} [key=value ...]", ""]
    if examples := OmegaConf.select(config, "hydra.help.header"):
        lines.append(examples)
    if groups:
        lines.append("== Groups (group=option) ==")
        for group in groups:
            options = ", ".join(presets.options(group, config_folders(arguments)))
            lines.append(textwrap.fill(f"{group}: {options}", 100, subsequent_indent="  "))
        lines.append("")
    text = "\n".join([*lines, "== Settings (key=value) ==", "$CONFIG"])
    OmegaConf.register_new_resolver("defcvr_help", lambda: text, replace=True)
    return "hydra.help.template=${defcvr_help:}"
