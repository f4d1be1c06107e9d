"""Fine-tuning as a user writes it with PyTorch and torchvision, as the rival of `train`."""

import copy

import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import prunelab
from prunelab.data import Feed

# A network without BatchNorm bears only the lower ones.
RATES, LOWER_RATES = (3e-4, 1e-3, 3e-3), (1e-4, 3e-4, 1e-3)
BATCH = 32
# torchvision's default goes down to 0.08 of the area, which suits a hundred epochs and not a few.
CROPPED_AREA = (0.35, 1.0)


def best_of_rates(start: prunelab.Artifact, train: Feed, val: Feed, epochs: int, seed: int) -> tuple[nn.Module, float]:
    """Train a whole run at each rate, and return the one with the lowest validation loss."""
    store = train.samples.store
    files = [store.root / store.files[row] for row in train.samples.rows.tolist()]
    photos = [v2.functional.pil_to_tensor(Image.open(file).convert("RGB")) for file in files]
    rates = RATES if any(isinstance(each, nn.BatchNorm2d) for each in start.model.modules()) else LOWER_RATES
    models = {rate: trained(start, photos, train.samples.labels, rate, epochs, seed) for rate in rates}

    @torch.no_grad()
    def loss(rate: float) -> float:
        scores = torch.cat([models[rate](inputs) for inputs, _ in val.batches()])
        return float(nn.functional.cross_entropy(scores, val.samples.labels).nan_to_num(torch.inf))

    best = min(rates, key=loss)
    return models[best], best


def trained(
    start: prunelab.Artifact, photos: list[torch.Tensor], labels: torch.Tensor, rate: float, epochs: int, seed: int
) -> nn.Module:
    """AdamW in one cycle, with random resized crops and flips, and BatchNorm in training mode."""
    torch.manual_seed(seed)
    model = copy.deepcopy(start.model).to(memory_format=torch.channels_last).train()
    crop = v2.RandomResizedCrop(start.preprocessing.shape[1:], CROPPED_AREA)
    augment = v2.Compose([crop, v2.RandomHorizontalFlip()])
    steps_per_epoch = max(1, round(len(photos) / BATCH))
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=epochs * steps_per_epoch)
    # Depthwise convolutions are slower in bfloat16.
    is_dense = all(each.groups == 1 for each in model.modules() if isinstance(each, nn.Conv2d))
    in_bfloat16 = is_dense and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    for _ in range(epochs):
        for batch in torch.randperm(len(photos)).tensor_split(steps_per_epoch):
            inputs = start.preprocessing(torch.stack([augment(photos[index]) for index in batch]))
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
                scores = model(inputs.contiguous(memory_format=torch.channels_last))
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores.float(), labels[batch]).backward()
            optimizer.step()
            schedule.step()
    return model.to(memory_format=torch.contiguous_format).eval()
