"""One Consensus scoring round on ResNet-56, against one plain forward pass for each candidate."""

import copy

import torch

from benchmarks.harness import named_model, print_table, race
from prunelab.data import Feed
from prunelab.methods.depth.consensus.distances import Reference
from prunelab.methods.depth.consensus.head_features import HeadFeatures
from prunelab.methods.depth.consensus.method import ConsensusOptions, scoring_batch
from prunelab.structure.blocks.finding import find_blocks


def main() -> None:
    (artifact, data), options = named_model("resnet56"), ConsensusOptions()
    model = artifact.model
    feed = Feed(data.main.balanced(options.samples, seed=0), artifact.preprocessing, torch.device("cpu"))
    size = scoring_batch(len(feed), feed.inference_batch())
    batches = [inputs for inputs, _ in feed.batches(size)]
    block_map = find_blocks(model, feed.example(size))
    candidates = [block for stage in block_map.stages for block in stage.blocks[1 - stage.fixed :]]
    head = HeadFeatures(model, block_map, feed.example())
    shortened = [block.removal(model).apply(copy.deepcopy(model)) for block in candidates]
    found = {}

    def score(name: str, features: torch.Tensor, without: list[torch.Tensor]) -> None:
        reference = Reference(features, feed.samples.labels)
        found[name] = torch.tensor([list(d.values()) for d in reference.distances_of_all(without, options.metrics)])

    def ours() -> None:
        features, without = head.measure(batches, candidates, [])
        score("prunelab", features, list(without.values()))

    @torch.no_grad()
    def plain(name: str, inputs: list[torch.Tensor]) -> None:
        def features(network: torch.nn.Module) -> torch.Tensor:
            seen = []
            with network.linear.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
                for batch in inputs:
                    network(batch)
            return torch.cat(seen)

        score(name, features(model), [features(network) for network in shortened])

    whole, split = "plain, one batch", f"plain, batches of {size}"
    seconds = race(
        {"prunelab": ours, whole: lambda: plain(whole, [torch.cat(batches)]), split: lambda: plain(split, batches)},
        repeats=5,
    )
    print(f"{len(candidates)} candidates, {len(feed)} samples, {torch.get_num_threads()} threads\n")
    print_table(
        ["Scoring", "Seconds", "Ratio to prunelab", "Largest relative difference in a distance"],
        [
            [
                name,
                f"{time:.2f}",
                f"{time / seconds['prunelab']:.2f}x",
                f"{(found[name] / found['prunelab'] - 1).abs().max():.1e}",
            ]
            for name, time in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
