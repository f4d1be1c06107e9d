"""What `predict` cannot know about its input, it refuses."""

import os

import pytest
import torch
from PIL import Image
from torch import nn

import prunelab
from prunelab import PrunelabError
from tests.libraries.test_huggingface import STORED


def test_image_files_are_refused_for_a_model_that_was_made_from_tensors(tmp_path):
    data = torch.rand(20, 1, 4, 4), torch.arange(20) % 2
    artifact = prunelab.train(nn.Sequential(nn.Flatten(), nn.Linear(16, 2)), data, steps=1).artifact
    Image.new("L", (4, 4), 200).save(tmp_path / "a.png")
    with pytest.raises(PrunelabError, match="no stored normalisation"):
        list(prunelab.predict(artifact, tmp_path / "a.png"))


@pytest.mark.slow
def test_a_table_of_texts_in_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "texts.csv")
    with pytest.raises(PrunelabError, match="Give a file"):
        list(prunelab.predict(STORED, tmp_path / "texts.csv"))
