"""Loads CSV, TSV, Parquet and JSON Lines files: `data=table` on the command line, `load` in Python."""

from hooktrain_tables.settings import load

__all__ = ["load"]
