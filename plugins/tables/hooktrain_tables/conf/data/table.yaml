_target_: hooktrain_tables.load
path: ???  # CSV, TSV, Parquet or JSON Lines
target: ???  # the column to predict
id: null  # by default the column "id", if there is one
kind: auto  # or classification, regression
loss: ${oc.select:task.loss,null}  # so that task=regression also sets the kind

# Columns. By default all are used, with types inferred from their values.
use: []
drop: []
categorical: []
numeric: []

# Splits. A split without its own file is held out from `path`.
val_path: null
test_path: null
val_fraction: 0.15
test_fraction: 0.2
split_seed: 0

# Empty cells are errors unless these settings handle them.
fill: null  # mean, median or a number
missing: []  # values that count as an empty cell
skip_unlabelled: false

# Needed only if the file is ambiguous.
decimal: null  # point or comma
date_format: null
encoding: null

max_categories: 1000
max_gb: 2
