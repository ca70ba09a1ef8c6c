"""The plan for pipelines: stencils, filters, pooling and short reductions, as loop nests over tiles on the chip."""
