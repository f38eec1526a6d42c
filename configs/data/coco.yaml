train: train2017
val: val2017
holdout: 0
