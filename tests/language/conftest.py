import shutil

import pytest

from prunelab.targets.text import TextTarget
from tests import decoders


@pytest.fixture(autouse=True)
def llama_cpp_only_where_asked_for(request, monkeypatch):
    """Whether it is installed changes the default target."""
    if "llama_cpp" not in request.fixturenames:
        monkeypatch.setattr("prunelab.targets.llama_cpp.programs.PROGRAMS", ("llama-that-is-not-installed",))


@pytest.fixture
def llama_cpp():
    if shutil.which("llama-server") is None:
        pytest.skip("llama.cpp is not installed")


@pytest.fixture
def time_by_size(monkeypatch):
    """An answer takes a millisecond for each 1,000 bytes of the model."""
    timed = TextTarget.timed

    def by_formula(self, runners, lengths):
        for runner in runners:
            runner.seconds = lambda lengths, size=runner.bytes: (size / 4e6, 3 * size / 4e6)
        return timed(self, runners, lengths)

    monkeypatch.setattr(TextTarget, "timed", by_formula)


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    return decoders.saved(tmp_path_factory.mktemp("tuned"), decoders.tuned())


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The flags for the questions as files."""
    folder = tmp_path_factory.mktemp("questions")
    train, test = (
        decoders.written(folder / "train.jsonl", decoders.TRAIN),
        decoders.written(folder / "test.jsonl", decoders.TEST),
    )
    return ["--data", train, "--test", test]
