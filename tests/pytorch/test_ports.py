"""Three models, each in PyTorch and as docs/pytorch.md says to port it.

Both sides have `forward`, and a `trainer` method that makes the optimizers and gives the step. A
step returns its losses and outputs, and the gradients by name.
"""

import numpy as np
import pytest

import nnkit as nn
from nnkit import functional as F
from nnkit.visitors import named_gradients
from tests.helpers import assert_close

torch = pytest.importorskip("torch")
TF = torch.nn.functional

STEPS = 4


def gradients_of(module):
    return {name: parameter.grad.clone() for name, parameter in module.named_parameters()}


# A U-Net, on images of odd size, with a Dice loss beside the cross-entropy.


def double_conv(library, inputs, outputs):
    return library.Sequential(
        library.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        library.BatchNorm2d(outputs),
        library.ReLU(inplace=True),
        library.Conv2d(outputs, outputs, 3, padding="same", padding_mode="reflect"),
        library.GroupNorm(2, outputs),
        library.SiLU(),
    )


def unet_layers(library):
    """Those that go down, those that enlarge, and those that merge in a skip connection."""
    return (
        [double_conv(library, *widths) for widths in [(3, 4), (4, 8), (8, 8)]],
        [
            library.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
            library.ConvTranspose2d(8, 4, 2, stride=2),
        ],
        [double_conv(library, *widths) for widths in [(16, 8), (8, 4)]],
    )


class TorchUNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.downs, self.ups, self.merges = map(torch.nn.ModuleList, unet_layers(torch.nn))
        self.head = torch.nn.Conv2d(4, 3, 1)

    def forward(self, x):
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = TF.max_pool2d(skips[-1], 2)
        x = self.downs[-1](x)
        for up, merge, skip in zip(self.ups, self.merges, reversed(skips), strict=True):
            x = up(x)
            x = TF.pad(x, [0, skip.size(3) - x.size(3), 0, skip.size(2) - x.size(2)])
            x = merge(torch.cat([skip, x], dim=1))
        return self.head(x)

    def trainer(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

        def step(images, masks):
            logits = self(images)
            found, wanted = logits.softmax(dim=1), TF.one_hot(masks, 3).permute(0, 3, 1, 2)
            dice = 2 * (found * wanted).sum(dim=(2, 3)) / (found + wanted).sum(dim=(2, 3))
            loss = TF.cross_entropy(logits, masks) + 1 - dice.mean()
            optimizer.zero_grad()
            loss.backward()
            gradients = gradients_of(self)
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            return {"logits": logits, "loss": loss, **gradients}

        return step


class UNet(nn.Module):
    def __init__(self):
        self.downs, self.ups, self.merges = unet_layers(nn)
        self.head = nn.Conv2d(4, 3, 1)

    def forward(self, x):
        skips = []
        for down in self.downs[:-1]:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.downs[-1](x)
        for up, merge, skip in zip(self.ups, self.merges, reversed(skips), strict=True):
            x = up(x)
            x = F.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
            x = merge(nn.concatenate([skip, x], axis=1))
        return self.head(x)

    def trainer(self):
        rate = nn.optim.schedules.cosine(0.1, STEPS)
        optimizer = nn.optim.SGD(self, rate, momentum=0.9, weight_decay=1e-4, clip_norm=0.5)

        def step(images, masks):
            logits = self(images)
            found, wanted = F.softmax(logits, axis=1), F.one_hot(masks, 3).permute(0, 3, 1, 2)
            dice = 2 * (found * wanted).sum(axis=(2, 3)) / (found + wanted).sum(axis=(2, 3))
            loss = F.cross_entropy(logits, masks) + 1 - dice.mean()
            optimizer.step(grads := loss.backward())
            return {"logits": logits, "loss": loss, **named_gradients(grads, self)}

        return step


def unet_batch(rng):
    return rng.normal(size=(2, 3, 13, 18)), rng.integers(3, size=(2, 13, 18))


# A convolutional GAN. The generator's loss comes from the critic as it is after its own step.


def generator(library):
    return library.Sequential(
        library.Unflatten(1, (6, 1, 1)),
        library.ConvTranspose2d(6, 8, 4, bias=False),
        library.BatchNorm2d(8),
        library.ReLU(True),
        library.ConvTranspose2d(8, 1, 4, 2, 1),
        library.Tanh(),
    )


def critic(library):
    return library.Sequential(
        library.Conv2d(1, 4, 4, 2, 1),
        library.LeakyReLU(0.2, inplace=True),
        library.Conv2d(4, 8, 4, 2, 1, bias=False),
        library.BatchNorm2d(8),
        library.LeakyReLU(0.2, inplace=True),
        library.Flatten(),
        library.Linear(32, 1),
        library.Sigmoid(),
    )


class TorchGAN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = generator(torch.nn), critic(torch.nn)

    def forward(self, noise):
        return self.critic(self.generator(noise))

    def verdict(self, images, label):
        belief = self.critic(images).view(-1)
        return torch.nn.BCELoss()(belief, torch.full_like(belief, label))

    def trainer(self):
        for_generator = torch.optim.Adam(self.generator.parameters(), 1e-2, betas=(0.5, 0.999))
        for_critic = torch.optim.RMSprop(self.critic.parameters(), 2e-3)

        def step(noise, real):
            fake = self.generator(noise)
            for_critic.zero_grad()
            self.verdict(real, 0.9).backward()
            self.verdict(fake.detach(), 0).backward()
            gradients = {f"critic.{name}": x for name, x in gradients_of(self.critic).items()}
            for_critic.step()

            for_generator.zero_grad()
            (loss := self.verdict(fake, 1)).backward()
            for_generator.step()
            return {"fake": fake, "loss": loss, **gradients_of(self), **gradients}

        return step


class GAN(nn.Module):
    def __init__(self):
        self.generator, self.critic = generator(nn), critic(nn)

    def forward(self, noise):
        return self.critic(self.generator(noise))

    def verdict(self, images, label):
        belief = self.critic(images).reshape(-1)
        return F.binary_cross_entropy(belief, nn.full_like(belief, label))

    def trainer(self):
        for_generator = nn.optim.Adam(self.generator, 1e-2, betas=(0.5, 0.999))
        for_critic = nn.optim.RMSprop(self.critic, 2e-3)

        def step(noise, real):
            fake, first = self.generator(noise), nn.Gradients()
            self.verdict(real, 0.9).backward(into=first)
            self.verdict(fake.detach(), 0).backward(into=first)
            for_critic.step(first)

            loss = self.verdict(fake, 1)
            for_generator.step(second := loss.backward())
            gradients = named_gradients(second, self) | named_gradients(first, self)
            return {"fake": fake, "loss": loss, **gradients}

        return step


def gan_batch(rng):
    return rng.normal(size=(8, 6)), rng.uniform(-1, 1, (8, 1, 8, 8))


# A physics-informed network for Burgers' equation, u_t + u u_x = viscosity u_xx.


def field(library):
    return library.Sequential(
        library.Linear(8, 16),
        library.Tanh(),
        library.Linear(16, 16),
        library.GELU(),
        library.Linear(16, 1),
    )


class TorchBurgers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(2, 4))
        self.field = field(torch.nn)
        self.log_viscosity = torch.nn.Parameter(torch.tensor(-1.0))

    def forward(self, points):
        angles = points @ self.frequencies
        return self.field(torch.cat([angles.sin(), angles.cos()], dim=-1)).squeeze(-1)

    def trainer(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)

        def slopes(y, points):
            return torch.autograd.grad(y, points, torch.ones_like(y), create_graph=True)[0]

        def step(points):
            start = points.clone()
            start[:, 1] = 0
            points.requires_grad_()
            u = self(points)
            u_x, u_t = slopes(u, points).unbind(1)
            u_xx = slopes(u_x, points)[:, 0]
            residual = u_t + u * u_x - self.log_viscosity.exp() * u_xx
            misfit = TF.mse_loss(self(start), -torch.sin(torch.pi * start[:, 0]))
            loss = residual.pow(2).mean() + misfit
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return {"u_xx": u_xx, "loss": loss, **gradients_of(self)}

        return step


class Burgers(nn.Module):
    def __init__(self):
        self.frequencies = nn.Buffer((2, 4), nn.init.Normal())
        self.field = field(nn)
        self.log_viscosity = nn.Parameter.of(-1.0)

    def forward(self, points):
        angles = points @ self.frequencies
        return self.field(nn.concatenate([angles.sin(), angles.cos()], axis=-1)).squeeze(-1)

    def trainer(self):
        optimizer = nn.optim.AdamW(self, 1e-2)

        def slopes(y, points):
            return nn.grad(y, points, upstream=nn.ones_like(y), create_graph=True)

        def step(points):
            start = nn.tensor(points).index_assign(np.s_[:, 1], 0)
            points = nn.tensor(points, requires_grad=True)
            u = self(points)
            u_x, u_t = slopes(u, points).moveaxis(1, 0)
            u_xx = slopes(u_x, points)[:, 0]
            residual = u_t + u * u_x - self.log_viscosity.exp() * u_xx
            misfit = F.mse_loss(self(start), -nn.sin(np.pi * start[:, 0]))
            loss = (residual**2).mean() + misfit
            optimizer.step(grads := loss.backward())
            return {"u_xx": u_xx, "loss": loss, **named_gradients(grads, self)}

        return step


def burgers_batch(rng):
    return (rng.uniform((-1, 0), 1, (32, 2)),)


def assert_match(ours, theirs, tolerance):
    """Each tensor, to within a fraction of its largest value."""
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        expected = tensor.detach().numpy()
        assert_close(ours[name], expected, rtol=0, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
@pytest.mark.parametrize(
    ("original", "port", "draw"),
    [
        (TorchUNet, UNet, unet_batch),
        (TorchGAN, GAN, gan_batch),
        (TorchBurgers, Burgers, burgers_batch),
    ],
)
def test_a_port_follows_its_original(original, port, draw, dtype, tolerance, mode):
    torch.manual_seed(0)
    theirs = original().to(getattr(torch, dtype))
    ours = port().to(dtype).load_state_dict(theirs.state_dict())
    their_step, our_step, rng = theirs.trainer(), mode(ours.trainer()), np.random.default_rng(0)
    for _ in range(STEPS):
        batch = [x.astype(dtype) if x.dtype.kind == "f" else x for x in draw(rng)]
        assert_match(
            our_step(*map(nn.tensor, batch)), their_step(*map(torch.tensor, batch)), tolerance
        )
        assert_match(ours.state_dict(), theirs.state_dict(), tolerance)
    outputs = mode(ours.eval())(nn.tensor(batch[0])), theirs.eval()(torch.tensor(batch[0]))
    assert_match(*({"in eval mode": output} for output in outputs), tolerance)
