# @package _global_
hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S-%f}
  output_subdir: null # The command saves .hydra/ itself, once it has results to go with it.
  hydra_logging: # Launchers may report, but not every library: fontTools logs each glyph table.
    formatters:
      simple: {class: defcvr.cli.process.LogFormatter}
    root: {level: WARNING}
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
  help:
    header: "" # A command's examples.
    template: |
      usage: defcvr ${hydra.job.config_name} [group=option ...] [key=value ...]

      == Groups ==
      $APP_CONFIG_GROUPS
      == Settings ==
      $CONFIG
