"""Example experiments on real data. Their configs are in `conf/experiment/`."""
