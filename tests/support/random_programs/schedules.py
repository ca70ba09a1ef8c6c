"""Random schedules. Many are refused, which is a right answer too."""

import dataclasses
import random

from flydsl import schedule as plans
from tests.support.random_programs.chains import schedule_chain
from tests.support.random_programs.loops import schedule_loops

_FIELDS = {
    "threads": (1, 8, 32, 48, 64, 96, 128, 256),
    "width": (1, 2, 4, 8, 16),
    "unroll": (1, 2, 3, 4),
    "rows": (1, 2, 3, 4, 8, 16, 24),
    "cols": (4, 8, 24, 32, 64),
    "threads_x": (1, 2, 3, 8, 16),
    "threads_y": (1, 2, 3, 8),
    "axes": ((0, 1), (1, 0), (0, 2), (2, 1)),
    "blocks": (1, 2, 3, 7, 20),
    "items": (1, 2, 3),
    "turns": (1, 2, 3),
    "parked": (1, 2),
    "prefetch": (1, 5),
    "warps": (1, 2, 3),
    "cluster": (1, 2, 3, 4),
    "residence": ("registers", "shared", "streaming"),
    "vector_axis": ("rows", "columns"),
    **dict.fromkeys(("bm", "bn", "bk", "br", "bc"), (16, 32, 64, 64, 128)),
    **dict.fromkeys(("warps_m", "warps_n", "tm", "tn"), (1, 2, 2, 4)),
    **dict.fromkeys(("stages", "splits", "group"), (1, 2, 3)),
    **dict.fromkeys(("cache_a", "cache_b"), ("swizzled", "shared", "registers")),
    **dict.fromkeys(("sweep", "resident", "warps_k", "input_stages"), (1, 2)),
    **dict.fromkeys(("tma", "pingpong"), (False, True)),
    "producer_warps": (0, 4),
}
_ELEMENTWISE = (plans.Generic, plans.ElementwiseVector, plans.ElementwiseRank2)
_REDUCTIONS = (plans.ReductionSingleBlock, plans.ReductionWarpRows, plans.ReductionTree, plans.ReductionAtomic)
_RECORDS = {
    "reduce": (plans.Generic, *_REDUCTIONS, plans.ReductionTree, *[plans.RowPipeline] * 3),
    "scan": (plans.Generic, plans.Scan, plans.Scan, plans.Scan, plans.RowPipeline),
    "dot": (plans.Generic, plans.BlockTile, *[plans.MmaTile] * 3),
    "attention": (plans.FlashAttention,),
    "attention_backward": (plans.FlashAttention,),
}
_NESTS = (
    ("block", "thread"),
    ("block", "thread", "vector"),
    ("block", "unroll", "thread", "vector"),
    (None, "thread", "vector"),
    (None, "unroll", "thread"),
    (None, "cluster", "thread"),
    (None, "warp", "thread"),
    (None, "vector"),
    (None, None),
)


def _place(rng, s, stage):
    return rng.choice(["compute_root", "compute_inline"]), ()


def _compute_at(rng, s, stage):
    names = list(s)
    consumer = s[rng.choice(names[names.index(stage.name) :])]
    return "compute_at", (consumer, rng.choice(consumer.axes or [None]))


def _plan(rng, s, stage):
    kind = rng.choice(_RECORDS.get((stage.reduction or stage.value).node.op, _ELEMENTWISE))
    known = [field.name for field in dataclasses.fields(kind) if field.name in _FIELDS]
    names = [name for name in known if rng.random() < min(0.4, 2.5 / len(known))]
    return "plan", (kind(**{name: rng.choice(_FIELDS[name]) for name in names}),)


def _rfactor(rng, s, stage):
    return "rfactor", (rng.choice(stage.reduce_axes or [None]), rng.randint(1, 6), rng.choice(["tree", "atomic"]))


def _tile(rng, s, stage):
    return "tile", ({axis: rng.choice([1, 3, 8, 32]) for axis in stage.axes[-2:]},)


def _reorder(rng, s, stage):
    axes = stage.axes + stage.reduce_axes
    return "reorder", rng.sample(axes, len(axes))


def _compute_with(rng, s, stage):
    return "compute_with", (rng.choice(list(s)),)


def _store_in(rng, s, stage):
    return "store_in", (rng.choice(["registers", "shared"]),)


def _kernel(rng, s, stage):
    return "kernel", (stage.name, *rng.sample(list(s), rng.randint(0, 1)))


def _for_dots(rng, s, stage):
    return rng.choice(
        [
            ("tensorize", (rng.choice([None, (1, 1), (2, 1), (2, 2)]),)),
            ("cache_read", (rng.randrange(2), rng.choice(["shared", "registers"]))),
            ("pipeline", (stage.reduce_axes[0].leaves()[0], rng.randint(1, 4))),
            ("rasterize", (rng.randint(1, 3),)),
            ("persistent", (rng.randint(1, 3),)),
        ]
    )


# None stands for a split with bindings.
_DIRECTIVES = (
    *[_plan] * 5,
    _place,
    _place,
    _compute_at,
    _tile,
    _reorder,
    _compute_with,
    _store_in,
    _kernel,
    None,
    None,
)


def _split(rng, stage, log):
    axis, nest = rng.choice([*stage.axes[-2:], *stage.reduce_axes[-1:]] or [None]), rng.choice(_NESTS)
    if len(stage.axes) > 1 and rng.random() < 0.2:
        log.append(f"{stage.name}.fuse{stage.axes[-2:]}")
        axis = stage.fuse(*stage.axes[-2:])
    extents = [rng.choice([1, 2, 3, 32, 64] if role == "thread" else [1, 2, 4]) for role in nest[1:]]
    log.append(f"{stage.name}.split({axis}, {extents}) as {nest}")
    for part, role in zip(stage.split(axis, *extents), nest, strict=True):
        if role in ("vector", "unroll"):
            (stage.vectorize if role == "vector" else stage.unroll)(part)
        elif role:
            stage.bind(part, role)


def random_schedule(seed, log):
    """A schedule function, which describes its directives in `log`."""

    def schedule(s):
        rng, stages = random.Random(seed), [s[name] for name in s]
        weights = [8 if stage.value.node.op in (*_RECORDS, "scatter") else 1 for stage in stages]
        outputs = {output.value for output in s.function.outputs}
        weights = [weight + 5 * (stage.value in outputs) for weight, stage in zip(weights, stages, strict=True)]
        log.clear()
        if schedule_chain(random.Random(seed), s, log) and seed % 5:
            return
        if schedule_loops(random.Random(seed), s, log) and seed % 5:
            return
        for stage in rng.choices(stages, weights, k=rng.choice([1, 1, 2, 3])) if stages else ():
            directive = rng.choice(
                [*_DIRECTIVES, *[_rfactor] * 3 * bool(stage.reduce_axes), *[_for_dots] * 6 * stage.is_dot]
            )
            if directive is None:
                _split(rng, stage, log)
                continue
            name, arguments = directive(rng, s, stage)
            log.append(f"{stage.name}.{name}{arguments}")
            getattr(s if name == "kernel" else stage, name)(*arguments)

    return schedule
