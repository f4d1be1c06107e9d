"""The figures for search, against scikit-learn and SciPy."""

import copy

import pytest
import torch
from scipy.stats import kendalltau
from sklearn.neighbors import NearestNeighbors

import prunelab
from prunelab import Batch
from prunelab.api.summary import index_advice
from prunelab.tasks import Embed, Match
from prunelab.tasks.ranking import NeighboursKept, RankAgreement


def figures(new, old, similarity="cosine"):
    metric = NeighboursKept(Embed(similarity))
    for after, before in zip(new.split(16), old.split(16), strict=True):
        metric.add({"output": after}, {"output": before}, Batch.of(before))
    return metric.figures()


@pytest.mark.parametrize("similarity", ["cosine", "euclidean"])
def test_neighbours_are_those_that_a_search_finds(similarity):
    old = torch.randn(100, 8) * torch.rand(100, 1)
    new = old + 0.2 * torch.randn_like(old)

    def nearest(queries, index):
        found = NearestNeighbors(metric=similarity).fit(index).kneighbors(queries, 11, return_distance=False)
        return [set([each for each in row if each != own][:10]) for own, row in enumerate(found)]

    def share(found):
        return sum(len(a & b) for a, b in zip(found, nearest(old, old), strict=True)) / 1000

    expected = {"neighbours_kept": share(nearest(new, new)), "neighbours_kept_in_old_index": share(nearest(new, old))}
    assert figures(new, old, similarity) == pytest.approx(expected, abs=0.002)


def test_rotated_vectors_need_a_new_index_and_noisy_ones_do_not():
    old = torch.randn(100, 8)
    rotated = figures(old @ torch.linalg.qr(torch.randn(8, 8)).Q, old)
    assert rotated["neighbours_kept"] == 1
    assert index_advice(rotated)[0].startswith("Rebuild")
    assert index_advice(figures(old + 0.1 * torch.randn_like(old), old))[0].startswith("There is no need")


def test_identical_texts_are_equally_good_neighbours_and_a_few_inputs_give_no_figure():
    old = torch.randn(4, 8).repeat(20, 1)
    assert figures(old + 1e-3 * torch.randn_like(old), old)["neighbours_kept"] == 1
    assert figures(old[:12], old[:12])["neighbours_kept"] is None


def test_lengths_count_only_where_the_similarity_reads_them():
    vectors = torch.randn(4, 8)
    arguments = {"output": 2 * vectors}, {"output": vectors}, Batch.of(vectors)
    assert [float(Embed(each).divergence(*arguments)) for each in ("cosine", "dot")] == pytest.approx(
        [0, 0.5], abs=1e-6
    )


def agreement(queries, new, old, separator=3):
    ids = torch.stack(
        [torch.full_like(queries, 2), queries + 10, queries * 0 + separator, queries * 0 + 9, queries * 0 + 3], 1
    )
    metric = RankAgreement(Match())
    batch = Batch(kwargs={"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    metric.add({"logits": new[:, None]}, {"logits": old[:, None]}, batch)
    return metric.value()


def test_rank_agreement_is_kendalls_within_each_query():
    queries, old = torch.arange(60) // 20, torch.randn(60)
    # A query's scores may all shift, and its ranking stays.
    new = old + 0.5 * torch.randn(60) + 10 * queries
    taus = [kendalltau(a, b).statistic for a, b in zip(new.split(20), old.split(20), strict=True)]
    assert agreement(queries, new, old) == pytest.approx((1 + sum(taus) / 3) / 2)
    assert agreement(torch.arange(60), new, old) == pytest.approx((1 + kendalltau(new, old).statistic) / 2)
    assert agreement(queries, new, old, separator=8) is None


def test_a_dead_channel_does_not_decide_an_embeddings_error():
    inputs, original = torch.randn(200, 8), torch.nn.Linear(8, 16)
    original.weight.data[0] = original.bias.data[0] = 1e-20
    changed = copy.deepcopy(original)
    changed.bias.data[0] = 0.01
    error = prunelab.evaluate(changed, inputs, against=original, task="embed").fidelity["output"]
    assert error == pytest.approx(0.01 / original(inputs).var(0).sum().sqrt().item(), rel=0.1)
