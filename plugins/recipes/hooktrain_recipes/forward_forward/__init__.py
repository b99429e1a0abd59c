"""The Forward-Forward algorithm, which trains each layer without backpropagation between layers."""
