goals: []          # such as ["val/accuracy >= 0.9"]
stop: false        # stop the run once every goal is reached
url: null          # the dashboard's URL; null sends nothing
run_id: null       # the run's id on the dashboard; null uses the run directory's name
timeout: 5s        # for one request, and for draining the queue when the run ends
retries: 2
queue_size: 10000  # maximum number of queued metrics
