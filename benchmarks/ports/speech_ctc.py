"""Speech recognition: waveforms, their log spectrograms, two convolutions, and CTC on letters."""

import numpy as np

from benchmarks.peers import import_torch

RATE = 1e-3


def sizes(small):
    """A frame, a hop, the network's width and the classes. At 16 kHz, a hop is 10 ms."""
    return (16, 8, 8, 5) if small else (400, 160, 128, 29)


def batches(count, small):
    """Utterances of 1 to 4 seconds, with 12 letters a second, padded to the batch's longest."""
    rng, (_, hop, _, classes), made = np.random.default_rng(0), sizes(small), []
    for _ in range(count):
        samples = rng.integers(*((150, 300, 4) if small else (16_000, 64_000, 8)))
        letters = samples // hop // 8
        waves = rng.normal(0, 0.1, (len(samples), samples.max())).astype("float32")
        waves *= np.arange(samples.max()) < samples[:, None]
        made.append(
            (waves, samples, rng.integers(1, classes, (len(samples), max(letters))), letters)
        )
    return made


def weights(small):
    rng, (frame, _, width, classes) = np.random.default_rng(1), sizes(small)
    shapes = {"0": (width, frame // 2 + 1, 5), "2": (width, width, 5), "4": (classes, width, 1)}
    arrays = {f"{n}.weight": rng.normal(0, (x[1] * x[2]) ** -0.5, x) for n, x in shapes.items()}
    arrays |= {f"{n}.bias": np.zeros(x[0]) for n, x in shapes.items()}
    return {name: x.astype("float32") for name, x in arrays.items()}


def network(nn, small):
    """It halves the count of frames."""
    frame, _, width, classes = sizes(small)
    return nn.Sequential(
        nn.Conv1d(frame // 2 + 1, width, 5, stride=2, padding=2),
        nn.GELU(),
        nn.Conv1d(width, width, 5, padding=2),
        nn.GELU(),
        nn.Conv1d(width, classes, 1),
    )


def nnkit_step(weights, small):
    import nnkit as nn
    from nnkit import functional as F

    (frame, hop, _, _), model = sizes(small), network(nn, small)
    model.load_state_dict(weights)
    optimizer = nn.optim.Adam(model, RATE)
    window = nn.tensor(np.hanning(frame + 1)[:-1], "float32")

    def step(waves, samples, targets, letters):
        power = nn.fft.stft(waves, frame, hop, window=window).square().sum(-1)
        log_probs = F.log_softmax(model(power.log1p()).permute(2, 0, 1), -1)
        loss = F.ctc_loss(log_probs, targets, samples // hop // 2 + 1, letters)
        optimizer.step(loss.backward())
        return loss

    return step


def torch_step(weights, small):
    torch = import_torch()
    F = torch.nn.functional
    (frame, hop, _, _), model = sizes(small), network(torch.nn, small)
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    window = torch.hann_window(frame)

    def step(*batch):
        waves, samples, targets, letters = map(torch.from_numpy, batch)
        spectra = torch.stft(waves, frame, hop, window=window, return_complex=True)
        power = spectra.real.square() + spectra.imag.square()
        log_probs = F.log_softmax(model(power.log1p()).permute(2, 0, 1), -1)
        loss = F.ctc_loss(log_probs, targets, samples // hop // 2 + 1, letters)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
