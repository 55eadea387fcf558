defaults:
  - shared/in_place
  - _self_
  - override hydra/job_logging: none

project: defcvr
entity: ???
