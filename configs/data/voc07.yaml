train: 2007_trainval
val: 2007_test
holdout: 0
