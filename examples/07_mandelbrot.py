"""The Mandelbrot set: each pixel loops until it escapes, in one kernel that reads no memory."""

import numpy as np

import flydsl.graph as fg

HEIGHT, WIDTH, MAX_STEPS = 24, 72, 40
SHADES = " .:-=+*#%@"


@fg.jit
def escape_times(left, top, pixel):
    x = left + fg.arange(WIDTH).to(fg.float32) * pixel
    y = top + fg.arange(HEIGHT).to(fg.float32)[:, None] * (2 * pixel)
    zero = fg.zeros((HEIGHT, WIDTH), dtype=fg.float32)

    def square_and_add(state):
        real, imaginary, steps = state
        return real * real - imaginary * imaginary + x, 2 * real * imaginary + y, steps + 1

    def escaped(state):
        return state[0] * state[0] + state[1] * state[1] > 4

    return fg.iterate(square_and_add, (zero, zero, zero.to(fg.int32)), max_steps=MAX_STEPS, until=escaped)[2]


def main():
    left, top, pixel = (np.array(value, np.float32) for value in (-2.2, -1.05, 0.045))
    times = escape_times(left, top, pixel)
    for row in times:
        print("".join(SHADES[steps * (len(SHADES) - 1) // MAX_STEPS] for steps in row))

    c = left + np.arange(WIDTH) * pixel + 1j * (top + np.arange(HEIGHT)[:, None] * 2 * pixel)
    z, expected = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(MAX_STEPS):
        inside = abs(z) <= 2
        z, expected = np.where(inside, z * z + c, z), expected + inside
    # Orbits at the set's edge are chaotic, so a few pixels may differ from float64's.
    np.testing.assert_array_less((times != expected).mean(), 0.005)


if __name__ == "__main__":
    main()
