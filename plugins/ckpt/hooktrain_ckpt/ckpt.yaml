every: 5m          # any period; null disables periodic saves
keep_last: 2       # null keeps all checkpoints
keep_best: 1
keep_every: null   # also keep the first checkpoint of each such period permanently
on_evaluation: false
