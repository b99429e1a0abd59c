_target_: core.Cluster
