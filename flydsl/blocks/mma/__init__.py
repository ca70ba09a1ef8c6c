"""What the matrix engines share: staged tiles, their loaders and their pipelines."""
