x_axis: steps      # or examples
graph: true        # the graph of one training step
histograms: false  # of the weights, at each evaluation
