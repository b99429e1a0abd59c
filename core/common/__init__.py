"""Errors, settings and utilities that every package uses. Nothing here imports TensorFlow."""
