train: 2007_trainval+2012_trainval
val: 2007_test
holdout: 0
