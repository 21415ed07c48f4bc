"""The same work in JAX, each rollout and each update one `lax.scan` under `jit`."""

from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import lax, random
from workloads.training_tasks import EPOCHS, MINIBATCHES, STEPS, TIME_LIMIT


def layers(key, sizes):
    keys = random.split(key, len(sizes) - 1)
    return [
        (random.normal(k, (a, b)) / a**0.5, jnp.zeros(b))
        for k, (a, b) in zip(keys, pairwise(sizes), strict=True)
    ]


def mlp(weights, x):
    for w, b in weights[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ weights[-1][0] + weights[-1][1]


def repeat(function, state, frames):
    function = jax.jit(function)

    def run():
        nonlocal state
        state, _ = jax.block_until_ready(function(state))
        return frames

    return run


def collect_cartpole(num_envs, steps):
    def step(weights, carry, _):
        key, state, count, total = carry
        key, act, restart = random.split(key, 3)
        logits = mlp(weights, state)
        action = random.categorical(act, logits)
        log_prob = jnp.take_along_axis(jax.nn.log_softmax(logits), action[:, None], 1)
        _, speed, angle, spin = state.T
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        push = (action * 20.0 - 10.0 + 0.05 * spin * spin * sin) / 1.1
        spin_rate = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        rates = jnp.stack([speed, push - 0.05 * spin_rate * cos / 1.1, spin, spin_rate], -1)
        after = state + 0.02 * rates
        fallen = (jnp.abs(after[:, 0]) > 2.4) | (jnp.abs(after[:, 2]) > 0.2094)
        late, reward = count + 1 >= 500, jnp.ones(num_envs)
        done = fallen | late
        row = (state, logits, action, log_prob, count, total, after, reward, fallen, late, done)
        fresh = random.uniform(restart, state.shape, minval=-0.05, maxval=0.05)
        state = jnp.where(done[:, None], fresh, after)
        return (key, state, jnp.where(done, 0, count + 1), jnp.where(done, 0, total + reward)), row

    def rollout(state):
        carry, rows = lax.scan(lambda c, x: step(state[0], c, x), state[1], length=steps)
        return (state[0], carry), rows

    key = random.key(0)
    carry = (key, jnp.zeros((num_envs, 4)), jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs))
    return repeat(rollout, (layers(key, [4, 64, 64, 2]), carry), num_envs * steps)


def observe(state):
    return jnp.stack([jnp.cos(state[:, 0]), jnp.sin(state[:, 0]), state[:, 1]], -1)


def log_prob(weights, mean, action):
    standardized = (action - mean) / jnp.exp(weights["log_std"])
    return (-0.5 * standardized**2 - weights["log_std"]).sum(-1)


def pendulum_step(weights, carry, _):
    key, state, count = carry
    key, act, restart = random.split(key, 3)
    seen = observe(state)
    mean = mlp(weights["actor"], seen)
    action = mean + jnp.exp(weights["log_std"]) * random.normal(act, mean.shape)
    (angle, spin), torque = state.T, jnp.clip(action[:, 0], -2, 2)
    cost = ((angle + jnp.pi) % (2 * jnp.pi) - jnp.pi) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = jnp.clip(spin + 0.05 * (15 * jnp.sin(angle) + 3 * torque), -8, 8)
    done = count + 1 >= TIME_LIMIT
    fresh = random.uniform(restart, state.shape, minval=-1) * jnp.array([jnp.pi, 1])
    state = jnp.where(done[:, None], fresh, jnp.stack([angle + 0.05 * spin, spin], -1))
    row = (seen, action, log_prob(weights, mean, action), -cost, done)
    return (key, state, jnp.where(done, 0, count + 1)), row


def loss(weights, seen, action, old, advantage, target):
    ratio = jnp.exp(log_prob(weights, mlp(weights["actor"], seen), action) - old)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage).mean()
    return 0.5 * ((mlp(weights["critic"], seen)[:, 0] - target) ** 2).mean() - gain


def adam(state, grads):
    weights, mean, square, t = state
    norm = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))
    grads = jax.tree.map(lambda g: g * jnp.minimum(1, 0.5 / (norm + 1e-6)), grads)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, grads)

    def move(w, m, v):
        return w - 3e-4 * m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-5)

    return jax.tree.map(move, weights, mean, square), mean, square, t + 1


def ppo_pendulum(num_envs):
    frames = num_envs * STEPS

    def look_back(later, row):
        advantage = row[0] + 0.99 * 0.95 * ~row[1] * later
        return advantage, advantage

    def iteration(state):
        learner, carry = state
        weights = learner[0]
        carry, rows = lax.scan(lambda c, x: pendulum_step(weights, c, x), carry, length=STEPS)
        seen, action, old, reward, done = rows
        value = mlp(weights["critic"], jnp.concatenate([seen, observe(carry[1])[None]]))[..., 0]
        errors = reward + 0.99 * ~done * value[1:] - value[:-1]
        _, gae = lax.scan(look_back, jnp.zeros(num_envs), (errors, done), reverse=True)
        data = (seen, action, old, (gae - gae.mean()) / (gae.std() + 1e-8), gae + value[:-1])
        data = [x.reshape(frames, *x.shape[2:]) for x in data]
        order = jax.vmap(lambda k: random.permutation(k, frames))(random.split(carry[0], EPOCHS))

        def update(learner, rows):
            return adam(learner, jax.grad(loss)(learner[0], *(x[rows] for x in data))), None

        learner, _ = lax.scan(update, learner, order.reshape(EPOCHS * MINIBATCHES, -1))
        return (learner, carry), reward.mean()

    key = random.key(0)
    weights = {"actor": layers(key, [3, 64, 64, 1]), "critic": layers(key, [3, 64, 64, 1])}
    weights["log_std"] = jnp.zeros(1)
    zeros = jax.tree.map(jnp.zeros_like, weights)
    carry = (key, random.uniform(key, (num_envs, 2)), jnp.zeros(num_envs, jnp.int32))
    return repeat(iteration, ((weights, zeros, zeros, jnp.ones(())), carry), frames)
