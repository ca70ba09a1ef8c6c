"""Every operator that takes a scalar, on elements at and around that scalar, where its rounding decides the result."""

import math

import torch
import torch.nn.functional as F
from functorch.compile import aot_function

from flydsl.torch.compiler import aot_arguments
from flydsl.torch.options import parse_options

FLOATS = [(dtype, s) for dtype in (torch.bfloat16, torch.float16, torch.float32) for s in (0.3, 2.7, 1001, 70000.5)]
INTEGERS = [(dtype, s) for dtype in (torch.uint8, torch.int8, torch.int32) for s in (3, -3, 2.7, 300, 2**24 + 1)]
FLOATS.remove((torch.float16, 70000.5))  # at which eager mode's own intermediate values overflow
SETTINGS = [*FLOATS, *INTEGERS, (torch.int64, 2**53 + 1), (torch.bool, 2), (torch.bool, 0.3)]

# These also take their scalar as a tensor of rank 0, on the host or on the device.
BINARY = {
    **{
        name: getattr(torch, name)
        for name in [
            "add",
            "sub",
            "rsub",
            "mul",
            "div",
            "floor_divide",
            "remainder",
            "fmod",
            "pow",
            "float_power",
            "copysign",
            "xlogy",
            "eq",
            "ne",
            "lt",
            "le",
            "gt",
            "ge",
            "clamp_min",
            "clamp_max",
            "maximum",
            "minimum",
            "fmax",
            "fmin",
            "atan2",
            "hypot",
            "logaddexp",
            "nextafter",
            "heaviside",
            "isclose",
            "bitwise_and",
            "bitwise_or",
            "bitwise_xor",
            "bitwise_left_shift",
            "bitwise_right_shift",
        ]
    },
    "div trunc": lambda x, s: torch.div(x, s, rounding_mode="trunc"),
    "div floor": lambda x, s: torch.div(x, s, rounding_mode="floor"),
    "xlog1py": torch.special.xlog1py,
    "s - x": lambda x, s: s - x,
    "s / x": lambda x, s: s / x,
    "s // x": lambda x, s: s // x,
    "s % x": lambda x, s: torch.remainder(s, x),
    "s ** x": lambda x, s: torch.pow(s, x),
    "s < x": lambda x, s: s < x,
    "s << x": lambda x, s: torch.bitwise_left_shift(s, x),
    "xlogy(s, x)": lambda x, s: torch.xlogy(s, x),
    "where": lambda x, s: torch.where(x > 1, x, s),
    "masked_fill": lambda x, s: x.masked_fill(x > 1, s),
    "index_fill": lambda x, s: x.index_fill(0, _places(x), s),
    "fill": lambda x, s: x.clone().fill_(s),
    "lerp": lambda x, s: torch.lerp(x, x.flip(0), s),
    "isin": lambda x, s: torch.isin(x, s),
    "searchsorted": lambda x, s: torch.searchsorted(x[:3].detach().sort()[0], s),
    "bucketize": lambda x, s: torch.bucketize(s, x[:3].detach().sort()[0], right=True),
}
OTHERS = {
    "add alpha": lambda x, s: torch.add(x, x.flip(0), alpha=s),
    "sub alpha": lambda x, s: torch.sub(x, x.flip(0), alpha=s),
    "rsub alpha": lambda x, s: torch.rsub(x, 1, alpha=s),
    "addcmul": lambda x, s: torch.addcmul(x, x, x.flip(0), value=_of_its_kind(x, s)),
    "addcdiv": lambda x, s: torch.addcdiv(x.abs(), x.abs(), x.flip(0).abs(), value=s),
    "addmm": lambda x, s: torch.addmm(x[:3], x[:3, None], x[None, :3], beta=s, alpha=s),
    "addmv": lambda x, s: torch.addmv(x[:3], x[:3, None], x[:1], beta=s, alpha=s),
    "addr": lambda x, s: torch.addr(x[:3], x[:3], x[:3], beta=s, alpha=s),
    "baddbmm": lambda x, s: torch.baddbmm(x[:3], x[None, :3, None], x[None, None, :3], beta=s, alpha=s),
    "index_add": lambda x, s: x.index_add(0, _places(x), x[:2], alpha=_of_its_kind(x, s)),
    "scatter": lambda x, s: x.scatter(0, _places(x), s),
    "scatter add": lambda x, s: x.detach().scatter(0, _places(x), s, reduce="add"),
    "clamp": lambda x, s: x.clamp(-s, s),
    "hardtanh": lambda x, s: F.hardtanh(x, -abs(s), abs(s)),
    "threshold": lambda x, s: F.threshold(x, s, -1),
    "threshold value": lambda x, s: F.threshold(x, 1, s),
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "softplus beta": lambda x, s: F.softplus(x, s),
    "softplus threshold": lambda x, s: F.softplus(x, 1, s),
    "leaky_relu": F.leaky_relu,
    "rrelu": lambda x, s: F.rrelu(x, s, 2 * s),
    "elu": F.elu,
    "celu": F.celu,
    "logit": torch.logit,
    "nan_to_num": lambda x, s: x.nan_to_num(s, s, -s),
    "isclose atol": lambda x, s: torch.isclose(x, torch.zeros_like(x), 0, s),
    "full_like": torch.full_like,
    "pad": lambda x, s: F.pad(x, (1, 1), value=s),
    "arange": lambda x, s: torch.arange(0, 7.5 * s, s, dtype=x.dtype, device=x.device),
    "linspace": lambda x, s: torch.linspace(0, s, 7, dtype=x.dtype, device=x.device),
    "logspace": lambda x, s: torch.logspace(0, 1, 7, min(abs(s), 50), dtype=x.dtype, device=x.device),
    "huber_loss": lambda x, s: F.huber_loss(x, torch.zeros_like(x), "none", s),
    "smooth_l1_loss": lambda x, s: F.smooth_l1_loss(x, torch.zeros_like(x), reduction="none", beta=s),
    "hinge_embedding_loss": lambda x, s: F.hinge_embedding_loss(x, -torch.ones_like(x), s, reduction="none"),
    "margin_ranking_loss": lambda x, s: F.margin_ranking_loss(x, x * 0, torch.ones_like(x), s, reduction="none"),
    "multi_margin_loss": lambda x, s: F.multi_margin_loss(F.pad(x[:3, None] / 2, (0, 1)), _places(x)[[0, 0, 0]], 1, s),
    "renorm": lambda x, s: x[:6].view(3, 2).renorm(2, 0, s)[:, 0],
    "normalize": lambda x, s: F.normalize(x[:6, None], eps=s),
    "vector_norm": lambda x, s: torch.linalg.vector_norm(x[:3], min(s, 4)),
    "var": lambda x, s: x[:6].var(correction=s),
    "layer_norm": lambda x, s: F.layer_norm(x[2:8], (6,), eps=s)[0],
    "rms_norm": lambda x, s: F.rms_norm(x[:6], (6,), eps=s),
    "round": lambda x, s: x[:6].round(decimals=1),
    **{
        f"foreach {name}": lambda x, s, name=name: getattr(torch, f"_foreach_{name}")([x.detach()], s)[0]
        for name in ["add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max"]
    },
}
CASES = {
    **BINARY,
    **OTHERS,
    **{f"{name}, host tensor": function for name, function in BINARY.items()},
    **{f"{name}, device tensor": function for name, function in BINARY.items()},
}


def _places(x):
    return torch.arange(2, device=x.device) * 4


def _of_its_kind(x, s):
    """PyTorch cannot trace a float as the factor of integers."""
    return s if x.is_floating_point() else int(s)


def elements(dtype, s):
    """The scalar as `dtype` between its neighbours, the same negated, their multiples, and special values."""
    if not dtype.is_floating_point:
        near = torch.tensor([-1, 0, 1]) + int(s)
        return torch.cat([near, -near, near * 2, torch.tensor([1, 2, 5, 100, -100])]).to(dtype)
    middle = torch.tensor([min(s, torch.finfo(dtype).max)]).to(dtype)
    near = torch.cat([middle.nextafter(middle * 0), middle, middle.nextafter(middle * 2)])
    special = torch.tensor([0, 1, 1 - s, -2, math.inf, math.nan]).to(dtype)
    return torch.cat([near, -near, near * 2, near * 7, special])


def results(name, dtype, s, device, compiled):
    """The result and, where there is one, the gradient."""
    x = elements(dtype, s).to(device).requires_grad_(dtype.is_floating_point)
    if name.endswith("tensor"):
        function, arguments = CASES[name], (x, torch.tensor(s, device="cpu" if "host" in name else device))
    else:
        function, arguments = (lambda x: CASES[name](x, s)), (x,)
    if compiled:
        plain, settings = function, aot_arguments(parse_options({}, None))
        function = aot_function(lambda *given: plain(*given), **settings)
    try:
        result = function(*arguments)
        gradient = torch.autograd.grad(result.sum(), x) if result.requires_grad else ()
    except RuntimeError as error:
        if "derivative for" not in str(error):
            raise
        result, gradient = function(x.detach(), *arguments[1:]), ()
    return [each.detach().cpu() for each in (result, *gradient)]


def differences(name, ours, eager, x):
    """Beyond a few roundings of the result or of the operand, so what shows is a decision that went the other way."""
    for title, a, b in zip(("result", "gradient")[: len(eager)], ours[: len(eager)], eager, strict=True):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            yield f"the {title} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
            continue
        wrong = a != b
        if a.is_floating_point():
            limits = torch.finfo(a.dtype)
            wrong = ~torch.isclose(a.double(), b.double(), max(4 * limits.eps, 1e-5), limits.tiny, equal_nan=True)
        if name.startswith(("s // x", "s % x")) and not x.is_floating_point():
            wrong &= x != 0  # the manual lists these two differences
        if (name, title) == ("softshrink", "gradient"):
            wrong &= ~x.isnan()
        if wrong.any():
            place = f" at {x[wrong].tolist()}" if wrong.shape == x.shape else ""
            yield f"the {title}{place} is {a[wrong].tolist()}, not {b[wrong].tolist()}"
