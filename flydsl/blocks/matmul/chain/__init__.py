"""Chains of products and passes over rows, whose tiles stay in registers from one step to the next."""

from flydsl.blocks.matmul.chain.hopper import HopperChain
from flydsl.blocks.matmul.chain.matrix_units import MmaChain
from flydsl.blocks.matmul.chain.steps import Block, ChainTiling, Columns, Pass, Product, Tile

__all__ = ["Block", "ChainTiling", "Columns", "HopperChain", "MmaChain", "Pass", "Product", "Tile"]
