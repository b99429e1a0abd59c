defaults: [supervised, _self_]
