"""A PPO update: a categorical policy, the clipped objective, a value loss and an entropy bonus."""

import numpy as np

import nnkit as nn
from benchmarks.peers import import_torch
from nnkit import functional as F
from nnkit.distributions import Categorical

ACTIONS, CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, RATE, CLIP_NORM = 6, 0.2, 0.5, 0.01, 3e-4, 0.5


def _sizes(small):
    """The most rows in a minibatch, features of an observation, and width."""
    return (20, 5, 8) if small else (1024, 64, 256)


def batches(count, small):
    """Observations, actions, their log-probabilities under the old policy, advantages, returns."""
    most, features, _ = _sizes(small)
    rng, made = np.random.default_rng(0), []
    for rows in rng.integers(most // 2, most + 1, count):
        x = rng.standard_normal((rows, features), "float32")
        actions, noise = rng.integers(0, ACTIONS, rows), rng.standard_normal((2, rows), "float32")
        old = (0.2 * noise[0] - np.log(ACTIONS)).astype("float32")
        made.append((x, actions, old, noise[1] + (actions == 0), x[:, 0] + noise[1]))
    return made


def _networks(layers, small):
    _, features, width = _sizes(small)
    return {
        name: layers.Sequential(
            *(layers.Linear(features, width), layers.Tanh()),
            *(layers.Linear(width, width), layers.Tanh()),
            layers.Linear(width, outputs),
        )
        for name, outputs in (("actor", ACTIONS), ("critic", 1))
    }


def weights(small):
    return nn.visitors.state_dict(nn.visitors.build(_networks(nn, small), seed=0))


def nnkit_step(weights, small):
    agent = _networks(nn, small)
    nn.visitors.load_state_dict(agent, weights)
    optimizer = nn.optim.Adam(agent, RATE, clip_norm=CLIP_NORM)

    def step(x, actions, old, advantages, returns):
        advantages = (advantages - nn.mean(advantages)) / (nn.std(advantages, ddof=1) + 1e-8)
        policy = Categorical(logits=agent["actor"](x))
        ratio = (policy.log_prob(actions) - old).exp()
        gain = nn.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages).mean()
        error = F.mse_loss(agent["critic"](x)[:, 0], returns)
        loss = VALUE_WEIGHT * error - gain - ENTROPY_WEIGHT * policy.entropy().mean()
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    agent = torch.nn.ModuleDict(_networks(torch.nn, small))
    agent.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    optimizer = torch.optim.Adam(agent.parameters(), RATE, fused=True)

    def step(*batch):
        x, actions, old, advantages, returns = map(torch.from_numpy, batch)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        policy = torch.distributions.Categorical(logits=agent["actor"](x))
        ratio = (policy.log_prob(actions) - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages).mean()
        error = torch.nn.functional.mse_loss(agent["critic"](x)[:, 0], returns)
        loss = VALUE_WEIGHT * error - gain - ENTROPY_WEIGHT * policy.entropy().mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(agent.parameters(), CLIP_NORM)
        optimizer.step()
        return loss.detach()

    return step
