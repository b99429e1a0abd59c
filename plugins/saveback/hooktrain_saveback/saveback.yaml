splits: null          # by default the test splits, else the validation splits
format: parquet       # or jsonl, csv, text, npz
series: null          # the columns; by default all
converter: null       # a function from a record to a record, such as mine.convert
on_evaluation: false  # also at each evaluation, not only at the end
part_rows: 100000
