curves: null  # metrics to plot, such as [loss,"f1/*"]; null selects all except per-class metrics
refresh: 10s  # minimum wall time between updates
