"""The files that a run stores."""
