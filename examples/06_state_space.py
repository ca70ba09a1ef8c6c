"""A selective state-space layer: the gates, the recurrence over time and the output gate are one kernel."""

import numpy as np

import flydsl.graph as fg


@fg.jit
def state_space(x, step, rate, gate):
    """h[t] = exp(-step[t] * rate) * h[t - 1] + step[t] * x[t], for inputs of (batch, time, channels)."""

    def then(earlier, later):
        # Two steps h -> a * h + b make one step of the same kind.
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    _, states = fg.scan((fg.exp(-step * rate), step * x), then, axis=1, init=(1.0, 0.0))
    return states * fg.sigmoid(gate)


def main():
    rng = np.random.default_rng(0)
    x, gate = rng.standard_normal((2, 2, 150, 16), np.float32)
    step, rate = rng.random(x.shape, np.float32), rng.random(16, np.float32)

    state, expected = 0, np.empty(x.shape)
    for t in range(x.shape[1]):
        state = np.exp(-step[:, t].astype(float) * rate) * state + step[:, t] * x[:, t]
        expected[:, t] = state / (1 + np.exp(-gate[:, t]))
    np.testing.assert_allclose(state_space(x, step, rate, gate), expected, atol=1e-5)
    print(state_space.compile(x, step, rate, gate).explain())


if __name__ == "__main__":
    main()
