# A method apart from any command, for studies and Python. The caller brings the data.
defaults:
  - shared/fit
  - dataset: null
  - trainer: null
  - logger: null
  - method: auto
