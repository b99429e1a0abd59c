examples: 15
series: null     # such as [id,input,prediction]; null selects the default series
splits: null     # null is the monitored split
every: 30s       # at most one preview in this period; 1 is every evaluation, null only the end
max_length: 200  # maximum characters per value
