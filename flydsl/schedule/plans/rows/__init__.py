"""Plans that sweep along rows: reductions, row pipelines and scans."""
