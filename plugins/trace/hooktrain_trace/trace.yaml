at: [0]       # steps to trace; 0 is before the first update
every: null   # any period
splits: null  # null selects train and the monitored split
top: 10       # number of ops in the printed table; 0 disables it
