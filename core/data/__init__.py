"""The data that users provide, and the iterators that deliver it to compiled calls."""
