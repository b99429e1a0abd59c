"""A model of named blocks, with custom summaries and a `saveback` converter."""
