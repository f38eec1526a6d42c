# Choose from a group with model=NAME, experiment=NAME and so on. A key that no chosen file sets
# is fitted to the data or keeps its default; `python train.py --help` lists them all.
defaults:
  - _self_
  - data: null
  - model: null
  - optim: null
  - experiment: null
