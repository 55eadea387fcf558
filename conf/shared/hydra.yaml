# @package _global_
hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S-%f}
  help:
    template: |
      usage: defcvr ${hydra.job.config_name} [group=option ...] [key=value ...]

      == Groups ==
      $APP_CONFIG_GROUPS
      == Settings ==
      $CONFIG
