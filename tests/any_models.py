"""Models that are more than a classifier of one tensor, and data for them."""

import torch
from torch import nn
from torch.nn import functional as F

from prunelab.tasks.registry import TASKS
from tests.networks import conv

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "fine", "bad", "dull", *"abcdefghijklmnopqrstuvw"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 80, "pad_token_id": 0}
IMAGE = SIZES | {"image_size": 16, "patch_size": 4}
SOUND = SIZES | {
    "conv_dim": (16, 16),
    "conv_stride": (4, 2),
    "conv_kernel": (8, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
# By class: its configuration.
ENCODERS = {
    "BertForSequenceClassification": TEXT,
    "DistilBertForTokenClassification": {
        "dim": 32,
        "n_layers": 3,
        "n_heads": 4,
        "hidden_dim": 64,
        "vocab_size": len(WORDS),
    },
    "RobertaModel": TEXT,
    "ElectraForQuestionAnswering": TEXT | {"embedding_size": 16},
    "MPNetModel": TEXT,
    "DebertaV2ForSequenceClassification": TEXT | {"pooler_hidden_size": 32},
    "AlbertModel": TEXT | {"embedding_size": 16},
    "ViTForImageClassification": IMAGE,
    "Dinov2Model": IMAGE,
    "Wav2Vec2ForSequenceClassification": SOUND | {"classifier_proj_size": 16},
}


def encoder(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**ENCODERS.get(name, TEXT) | settings)).eval()


def token_batch(count, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(length // 2, length + 1, (count, 1), generator=generator)
    mask = (torch.arange(length) < lengths).long()
    return {
        "input_ids": torch.randint(5, len(WORDS), (count, length), generator=generator) * mask,
        "attention_mask": mask,
    }


def batches_for(model, count=6):
    """Of differing lengths, where the model has a length."""
    if model.main_input_name == "input_ids":
        return [token_batch(16, 8 + number, seed=number) for number in range(count)]
    shapes = [(3, 16, 16) if model.main_input_name == "pixel_values" else (200 + 8 * n,) for n in range(count)]
    return [{model.main_input_name: torch.randn(16, *shape)} for shape in shapes]


def tokenizer():
    from transformers import BertTokenizer

    return BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, model_max_length=64)


def reviews(count=400):
    """Texts with one telling word, and whether that is a good one."""
    generator = torch.Generator().manual_seed(0)
    texts, labels = [], []
    for number in range(count):
        words = [WORDS[i] for i in torch.randint(9, len(WORDS), (2 + number % 9,), generator=generator)]
        words.insert(number % len(words), WORDS[5 + number % 4])
        texts.append(" ".join(words))
        labels.append(int(number % 4 < 2))
    return texts, labels


def embedder(folder, pooling="mean", dense=False, include_prompt=True, **settings):
    """A SentenceTransformer of a small random BERT."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder("BertModel", initializer_range=0.2).save_pretrained(folder / "encoder")
    tokenizer().save_pretrained(folder / "encoder")
    head = [modules.Pooling(32, pooling, include_prompt)]
    if dense:
        head += [modules.Dense(head[0].get_embedding_dimension(), 24), modules.LayerNorm(24), modules.Normalize()]
    first = modules.Transformer(str(folder / "encoder"), max_seq_length=10)
    return SentenceTransformer(modules=[first, *head], device="cpu", **settings)


def review_model(folder, layers=3):
    """A trained BERT with its tokeniser, as `save_pretrained` leaves them."""
    torch.manual_seed(0)
    model, (texts, labels) = (
        encoder("BertForSequenceClassification", num_hidden_layers=layers, id2label={0: "NEGATIVE", 1: "POSITIVE"}),
        reviews(),
    )
    inputs, optimizer = (
        tokenizer()(texts, padding=True, return_tensors="pt"),
        torch.optim.Adam(model.parameters(), 2e-3),
    )
    for rows in torch.randint(len(texts), (120, 32)):
        optimizer.zero_grad()
        model(**{key: value[rows] for key, value in inputs.items()}, labels=torch.tensor(labels)[rows]).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


class UNet(nn.Module):
    def __init__(self, outputs=3, width=16):
        super().__init__()

        def double(inputs, outputs):
            return nn.Sequential(
                conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU(), conv(outputs, outputs), nn.ReLU()
            )

        self.down, self.bottom, self.merge = double(1, width), double(width, 2 * width), double(2 * width, width)
        self.up, self.last = nn.ConvTranspose2d(2 * width, width, 2, 2), conv(width, outputs, 1)

    def forward(self, image):
        skip = self.down(image)
        return self.last(self.merge(torch.cat([skip, self.up(self.bottom(F.max_pool2d(skip, 2)))], 1)))


class RawSsdLite(nn.Module):
    def __init__(self):
        from torchvision.models.detection import ssdlite320_mobilenet_v3_large

        super().__init__()
        whole = ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=5)
        self.backbone, self.head = whole.backbone, whole.head

    def forward(self, images):
        return self.head(list(self.backbone(images).values()))


def lraspp():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    return lraspp_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=5)


class Tagger(nn.Module):
    """Takes token ids and PyTorch's own kind of mask, which is True at padding."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(len(WORDS), 32), nn.Linear(32, 5)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(2))

    def forward(self, ids, padding):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return self.head(x)


class TwoByTwo(nn.Module):
    """Two inputs and a plain value, and outputs of very different scales in a nest."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(3, 48), nn.Linear(2, 48)
        self.body = nn.Sequential(nn.Tanh(), nn.Linear(48, 48), nn.Tanh())
        self.large, self.small = nn.Linear(48, 4), nn.Sequential(nn.Linear(48, 24), nn.Tanh(), nn.Linear(24, 2))

    def forward(self, a, b, gain=1.0):
        features = self.body(self.left(a) + self.right(b))
        return {"large": 1000 * gain * self.large(features), "more": [self.small(features) / 1000, None]}


def smooth_images(count, height=16, width=16):
    return F.interpolate(torch.rand(count, 1, 4, 4), (height, width), mode="bicubic").clamp(0, 1)


# A detector needs boxes, and has its tests in tests/detection.
ON_ANY_OUTPUTS = {name: task for name, task in TASKS.items() if name != "detect"}
