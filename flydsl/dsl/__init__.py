"""The kernel language. No module here imports itself by way of others; see `operations`."""

from flydsl.dsl import arithmetic as arithmetic  # gives scalars their operators
