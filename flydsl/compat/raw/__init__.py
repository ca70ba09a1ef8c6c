"""`flydsl._mlir`: MLIR's own builders, adapted so that their values mix with those of `fx`."""
