"""Engines for attention and its gradients.

All of them do one thing. A block keeps some *own* rows and walks over tiles of *other* rows. It multiplies pairs of
own and other matrices into scores, makes weights of those, and adds up other matrices by the weights. The own rows
are queries for attention and for the gradient of q, and keys for the gradients of k and v.
"""

from flydsl.blocks.attention.approximations import reciprocal_from_one
from flydsl.blocks.attention.cdna import on_mfma
from flydsl.blocks.attention.few_queries import few_queries
from flydsl.blocks.attention.hopper import Hopper
from flydsl.blocks.attention.hopper_backward import HopperBackward
from flydsl.blocks.attention.matrix import Matrix, Memory
from flydsl.blocks.attention.pages import Pages
from flydsl.blocks.attention.reach import Limit
from flydsl.blocks.attention.registers import in_registers
from flydsl.blocks.attention.rows import Ahead, Results, Rule
from flydsl.blocks.attention.score_sums import sum_scores
from flydsl.blocks.attention.survey import survey
from flydsl.blocks.attention.tiling import Lists, Spot, Tiling

__all__ = [
    "Ahead",
    "Hopper",
    "HopperBackward",
    "Limit",
    "Lists",
    "Matrix",
    "Memory",
    "Pages",
    "Results",
    "Rule",
    "Spot",
    "Tiling",
    "few_queries",
    "in_registers",
    "on_mfma",
    "reciprocal_from_one",
    "sum_scores",
    "survey",
]
