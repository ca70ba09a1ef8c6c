"""Graphs whose operations have another lowering than in commit 1296aae, with the shapes of their inputs."""

import flydsl.graph as fg


def conv(x, w, b):
    return fg.relu(fg.conv(x, w, b, padding=1))


def conv_then_head(x, w, v):
    pooled = fg.mean(fg.relu(fg.conv(x, w, stride=2)), (2, 3))
    return fg.softmax(pooled @ v)


def conv_and_rows(x, w, y):
    return fg.conv(x, w), fg.softmax(y)


def conv_gradient(x, w):
    return fg.grad(lambda x, w: fg.sum(fg.tanh(fg.conv(x, w))), (0, 1))(x, w)


def depthwise(x, w):
    return fg.relu(fg.conv(x, w, padding=1, groups=8))


def depthwise_then_head(x, w, v):
    features = fg.conv(x, w, padding=1, groups=8).reshape(-1, 100)
    return fg.softmax(features @ v)


def depthwise_gradient(x, w, y):
    return *fg.grad(lambda x, w: fg.sum(fg.tanh(fg.conv(x, w, groups=8))), (0, 1))(x, w), fg.softmax(y)


def max_pool(x):
    return fg.max_pool(x, 3, stride=2, padding=1)


def avg_pool(x):
    return fg.avg_pool(x, 2)


def pool_gradient(x):
    return fg.grad(lambda x: fg.sum(fg.tanh(fg.max_pool(x, 2))))(x)


def cross_entropy(x, y):
    return fg.mean(fg.cross_entropy(x, fg.argmax(y, 1)))


def loss_gradient(x, y):
    return fg.grad(lambda x: fg.mean(fg.cross_entropy(x, fg.argmax(y, 1))))(x)


def softplus(x):
    return fg.softplus(x), fg.sum(fg.where(x > 0, x, 1), 0)


def hypot(x, y):
    return fg.softmax(fg.hypot(x, y))


def layer_norm(x, w):
    return fg.layer_norm(x, w, w)


def norm_gradient(x, w):
    return fg.grad(lambda x, w: fg.sum(fg.tanh(fg.layer_norm(x, w, w))), (0, 1))(x, w)


def variance(x):
    return fg.var(x, 0)


def gather(x, y):
    return fg.softmax(x[fg.argmax(y, 1)])


def scatter(x, y):
    return x.at[fg.argmax(y, 1)].add(x)


def stencil(x):
    for _ in range(2):
        p = fg.pad(x, 1)
        x = (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) / 4
    return x


IMAGE, ROWS = (2, 8, 10, 10), (8, 64)
SHAPES = {
    conv: [IMAGE, (16, 8, 3, 3), (16,)],
    conv_then_head: [IMAGE, (16, 8, 3, 3), (16, 48)],
    conv_and_rows: [IMAGE, (16, 8, 3, 3), ROWS],
    conv_gradient: [IMAGE, (16, 8, 3, 3)],
    depthwise: [IMAGE, (8, 1, 3, 3)],
    depthwise_then_head: [IMAGE, (8, 1, 3, 3), (100, 48)],
    depthwise_gradient: [IMAGE, (8, 1, 3, 3), ROWS],
    max_pool: [IMAGE],
    avg_pool: [IMAGE],
    pool_gradient: [IMAGE],
    cross_entropy: [ROWS, ROWS],
    loss_gradient: [ROWS, ROWS],
    softplus: [ROWS],
    hypot: [ROWS, ROWS],
    layer_norm: [ROWS, (64,)],
    norm_gradient: [ROWS, (64,)],
    variance: [ROWS],
    gather: [ROWS, (8, 8)],
    scatter: [ROWS, (8, 8)],
    stencil: [(16, 32)],
}
