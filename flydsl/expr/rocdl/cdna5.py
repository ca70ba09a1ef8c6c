"""What gfx1250 has."""

from flydsl.dsl.rocdl.matrix import WMMAScale
from flydsl.dsl.rocdl.tdm import TDM, make_tdm_atom

__all__ = ["TDM", "WMMAScale", "make_tdm_atom"]
