"""Builds, compiles and runs training steps and forward passes."""
