"""The algorithms' rules in NumPy and float64, for all workers at once, on one tensor.

Each is a generator that is sent the gradients and examples of an update, with a row for each
worker. It changes `run.x`, and keeps the trained model in `run.trained` if that is not the mean.
"""

import numpy as np

MOMENTUM = 0.5


class Run:
    def __init__(self, start, size):
        self.n, self.t, self.rate, self.trained = size, 0, None, None
        self.x = np.stack([start.astype(float)] * size)
        self.velocity = np.zeros_like(self.x)

    def descend(self, g):
        self.velocity = MOMENTUM * self.velocity - self.rate * g
        self.x = self.x + self.velocity

    def everywhere(self, x):
        self.x = np.stack([x] * self.n)


def rows(numbers, like):
    return np.reshape(numbers, (-1,) + (1,) * (like.ndim - 1))


def no_sync(run):
    while True:
        g, _ = yield
        run.descend(g)


def crossbow(run, momentum=0.9):
    z, v, rate = run.x[0], 0, 0
    while True:
        g, _ = yield
        if run.rate < rate:
            run.everywhere(z)
        c, rate = (run.x - z) / run.n, run.rate
        run.descend(g)
        run.x = run.x - c
        v = momentum * v + c.sum(0)
        run.trained = z = z + v


def easgd(run, period):
    run.trained = run.x[0]
    while True:
        g, _ = yield
        run.descend(g)
        if (run.t + 1) % period == 0:
            d = 0.9 / run.n * (run.x - run.trained)
            run.x, run.trained = run.x - d, run.trained + d.sum(0)


def diloco(run, period, rate=0.7, momentum=0.9):
    anchor, m, seen = run.x[0], 0, 0
    while True:
        g, examples = yield
        run.descend(g)
        seen = seen + examples
        if (run.t + 1) % period == 0:
            delta, seen = anchor - np.average(run.x, 0, seen), 0
            m = momentum * m + delta
            anchor = anchor - rate * (delta + momentum * m)
            run.everywhere(anchor)


def local_sgd(run, period):
    return diloco(run, period, rate=1, momentum=0)


def one_peer(x, t):
    hop = 2 ** (t % int(np.ceil(np.log2(len(x)))))
    return (x + np.roll(x, hop, axis=0)) / 2


def gossip(run, order):
    while True:
        g, _ = yield
        if order == "mix_first":
            run.x = one_peer(run.x, run.t)
        run.descend(g)
        if order == "step_first":
            run.x = one_peer(run.x, run.t)


def push_sum(run):
    """On a star, whose hub and leaves come to hold different masses."""
    links = np.eye(run.n)
    links[0] = links[:, 0] = 1
    split, w = links / links.sum(0), np.ones(run.n)
    u = run.x
    while True:
        g, _ = yield
        run.x = u
        run.descend(g)
        u, w = np.tensordot(split, run.x, 1), split @ w
        run.x, run.trained = u / rows(w, u), u.sum(0) / w.sum()


def top_k(run, density):
    e = np.zeros_like(run.x)
    while True:
        g, examples = yield
        a = (g * rows(examples / examples.mean(), g) + e).reshape(run.n, -1)
        s = np.zeros_like(a)
        for row, sent in zip(a, s, strict=True):
            keep = np.argsort(-abs(row), kind="stable")[: max(1, int(density * len(row)))]
            sent[keep] = row[keep]
        e = (a - s).reshape(g.shape)
        run.descend(s.mean(0).reshape(g.shape[1:]))


def powersgd(run, q):
    """As one worker that is given the mean gradient, whose trajectory is the same."""
    e = 0
    while True:
        g, examples = yield
        m = np.average(g, 0, examples) + e
        approximation = m
        if m.ndim > 1:
            matrix = m.reshape(-1, m.shape[-1])
            p = matrix @ q
            for i in range(p.shape[1]):  # Gram-Schmidt
                p[:, i] -= p[:, :i] @ (p[:, :i].T @ p[:, i])
                p[:, i] /= np.linalg.norm(p[:, i])
            q = matrix.T @ p
            approximation = (p @ q.T).reshape(m.shape)
        e = m - approximation
        run.descend(approximation)


def adasum_of(updates):
    """The paper's butterfly, on a power of two of updates that is made up with zeros."""

    def pair(a, b):
        return sum((1 - (np.vdot(a, b) / 2 / np.vdot(x, x) if x.any() else 0)) * x for x in (a, b))

    size = 1 << (len(updates) - 1).bit_length()
    d = [*updates, *[0 * updates[0]] * (size - len(updates))]
    for k in range(size.bit_length() - 1):
        d = [pair(d[i], d[i ^ 1 << k]) for i in range(size)]
    return d[0]


def adasum(run):
    while True:
        g, examples = yield
        before = run.x
        run.descend(g)
        run.everywhere(before[0] + adasum_of((run.x - before) * rows(examples > 0, g)))
