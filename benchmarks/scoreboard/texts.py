"""Text encoders on the scoreboard. Their files are scored here, a text at a time, with NumPy and SciPy."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from scipy.stats import spearmanr

from benchmarks.scoreboard.bench import Work
from prunelab.data import Preprocessing, Samples
from prunelab.support.files import write_text


def texts_of(samples: Samples) -> list[tuple[str, ...]]:
    return [samples.store.texts[row] for row in samples.rows.tolist()]


def vectors(file: Path, preprocessing: Preprocessing, texts: Sequence[str]) -> np.ndarray:
    """The file's first output for each text. Vectors for each token are averaged, as these models' pooling does."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, found = onnxruntime.InferenceSession(file, options), []
    for text in texts:
        given = {name: each.numpy() for name, each in preprocessing.encoded([text]).kwargs.items()}
        feed = {port.name: given.get(port.name, 0 * given["input_ids"]) for port in session.get_inputs()}
        output = session.run(None, feed)[0][0]
        found.append(output.mean(0) if output.ndim == 2 else output)
    return np.stack(found)


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@dataclass(frozen=True)
class TextWork(Work):
    """The score is the accuracy, or for scored pairs Spearman's correlation, in percent."""

    def accuracy(self, file: Path, preprocessing: Preprocessing | None = None) -> float:
        kept = self.folder / f"accuracy-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.txt"
        if not kept.exists():
            test, tokeniser = self.data.test, preprocessing or self.model.preprocessing
            sides = [vectors(file, tokeniser, side) for side in zip(*texts_of(test), strict=True)]
            if len(sides) == 1:
                score = np.mean(sides[0].argmax(1) == test.labels.numpy())
            else:
                score = spearmanr((unit(sides[0]) * unit(sides[1])).sum(1), test.store.scores[test.rows]).statistic
            write_text(kept, str(100 * float(score)))
        return float(kept.read_text())
