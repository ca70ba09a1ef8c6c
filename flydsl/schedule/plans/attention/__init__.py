"""Plans for regions that hold attention or its gradients."""

from flydsl.schedule.plans.attention.building import build, frames
from flydsl.schedule.plans.attention.pins import pin_attention
from flydsl.schedule.plans.attention.planning import attention_cost, plan_attention

__all__ = ["attention_cost", "build", "frames", "pin_attention", "plan_attention"]
