defaults: [supervised, _self_]
loss: mse
metrics: [mae]
