"""Plans for regions that hold attention or its gradients."""

from flydsl.schedule.attention.building import build, frames
from flydsl.schedule.attention.pins import pin_attention
from flydsl.schedule.attention.planning import attention_cost, plan_attention

__all__ = ["attention_cost", "build", "frames", "pin_attention", "plan_attention"]
