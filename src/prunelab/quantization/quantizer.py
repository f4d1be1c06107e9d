"""Quantisation after training: equalise the ranges, observe, round the weights, then correct the biases."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.fx import Node

from prunelab.artifact.quantization import ActivationScale, Quantization, WeightScales
from prunelab.data.batch import Batch, Inputs
from prunelab.quantization.calls import Call, by_layer, embedding_tables, quantizable_ops
from prunelab.quantization.equalising import equalise
from prunelab.quantization.integer_graph import Assignment, FullyIntegerGraph, IntegerGraph
from prunelab.quantization.rounding import (
    ValueSample,
    compensated,
    largest_weight,
    nearest,
    rounded_table,
    scales_of,
    steps_of,
    weight_scales,
)
from prunelab.quantization.simulation import rounded
from prunelab.structure.graph.capturing import capture, shape_of
from prunelab.structure.graph.folding import Lockstep
from prunelab.structure.graph.gradients import Watcher, probing_passes
from prunelab.structure.graph.linear_ops import LinearOp, is_relu6
from prunelab.structure.graph.moments import Moments
from prunelab.structure.graph.program import Program, Step
from prunelab.structure.modules.outputs import Outputs
from prunelab.support.console import progress
from prunelab.tasks import Task
from prunelab.tasks.task import real_entries

TEMPERATURE = 2.0
ROWS_PER_COLUMN, FEWEST_ROWS, MOST_COLUMNS = 8, 4096, 8192
# The batches that correct the biases are all in memory at once.
MOST_BYTES = 2**29
# Compensated rounding leaves about this share of the squared error that rounding to the nearest would.
COMPENSATED_SHARE = 0.5
# The two ways to correct the biases are compared on about so many inputs.
COMPARED_SAMPLES = 32
# One layer's or table's weights may lose this share of the task's tolerance.
WEIGHT_SHARE = 0.2
# A row of a narrower table saves too little beside its scale.
NARROWEST_TABLE = 16


class Quantizer:
    """Post-training quantisation. The constructor equalises `model` in place and calibrates; `finish` rounds it.

    `layers` has the calls of each layer by its weight's name, and `ops` every call by its label. `tensor_losses`
    estimates, in the task's divergence, what rounding each activation costs. A layer with more inputs than
    `most_columns` is rounded to the nearest. With `fully_integer`, every tensor gets a scale. With `dynamic`, the
    tokens that a Linear layer reads may take theirs at run time.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Inputs],
        task: Task,
        most_columns: int = MOST_COLUMNS,
        fully_integer: bool = False,
        dynamic: bool = False,
    ) -> None:
        self._task = task.softened(TEMPERATURE)
        self._fully_integer = fully_integer
        self._batches = batches
        self.graph = capture(model, batches[0])
        equalise(self.graph, progress(batches, "Equalising", len(batches)))
        self.ops = {op.label: op for op in quantizable_ops(self.graph)}
        self.layers = by_layer(self.ops.values())
        self._moments = {name: Moments(calls[0].columns <= most_columns) for name, calls in self.layers.items()}
        self._means: dict[str, list[Tensor]] = defaultdict(list)
        # For each rounded layer, by how much the rounding lowered its outputs' means.
        self._bias_errors: dict[str, Tensor] = {}
        # Any choice of integer layers rounds only tensors that the choice of all of them rounds or passes on.
        whole = IntegerGraph(self.graph, self.layers)
        self._extra_tensors = FullyIntegerGraph(self.graph).tensors() if fully_integer else {}
        rounded_nodes = [*whole.outputs, *whole.tensors().values(), *self._extra_tensors.values()]
        samples = {node: ValueSample() for node in rounded_nodes}
        watchers = [Watcher(op.node, partial(self._observe_layer, op), op.source) for op in self.ops.values()]
        readers = {op.source: op for op in self.ops.values() if op.weight.ndim == 2}
        for node, sample in samples.items():
            watchers.append(Watcher(node, partial(self._observe_values, sample, readers.get(node))))
            if dynamic and node not in whole.outputs and _has_only_token_readers(node, whole):
                watchers.append(Watcher(node, partial(_observe_ranges, sample)))
        probing_passes(self.graph, watchers, progress(batches, "Calibrating", len(batches)), self._task.probe)
        self._per_input = 0.5 / sum(map(len, batches))
        found = {node: sample.best_scale(6.0 if is_relu6(node) else None) for node, sample in samples.items()}
        self._scales = {node: scale for node, (scale, _) in found.items()}
        # Two scores that were both clipped would tie.
        integer_outputs = (node for node in self.graph.outputs if node in self._extra_tensors.values())
        self._scales |= {node: samples[node].whole_range() for node in integer_outputs}
        self.tensor_losses = {node: loss * self._per_input for node, (_, loss) in found.items()}
        # A layer that no gradient reached does not bear on the scores.
        unseen = {node for node, sample in samples.items() if not sample.count}
        unreached = {op.name for op in self.ops.values() if not self._means[op.label] or op.source in unseen}
        self.ops = {label: op for label, op in self.ops.items() if op.name not in unreached}
        self.layers = by_layer(self.ops.values())

    def weight_loss(self, name: str, integer: bool) -> float:
        """Estimate, in the task's divergence, what rounding this layer's weights costs."""
        op, moments = self.layers[name][0], self._moments[name]
        steps = scales_of(op.matrix, largest_weight(op, integer))
        variance = moments.variances.sum(1)
        noise = COMPENSATED_SHARE * steps.square() / 12 * variance.repeat_interleave(op.width // op.groups)
        return float(noise @ moments.sensitivity) * self._per_input

    def finish(self, assignment: Assignment, target: str, with_tables: bool = False) -> Quantization:
        """Round the weights in place, and `with_tables` the embeddings, correct the biases, and return the scales."""
        names = [name for name, calls in self.layers.items() if calls[0].owner not in assignment.floats]
        integer = set(assignment.integer_names(self.graph)).intersection(names)
        graph = IntegerGraph(self.graph, integer)
        expected = self._outputs([Step.of(node) for node in self.graph.nodes])
        tables = self._round_tables(expected) if with_tables else ()
        weights = {name: self._round(name, name in integer) for name in progress(names, "Rounding", len(names))}
        activations = {name: self._scales[node] for name, node in (self._extra_tensors | graph.tensors()).items()}
        self._correct_biases(graph, activations, expected)
        return Quantization(target=target, weights=weights, activations=activations, tables=tables)

    def _round_tables(self, expected: list[Outputs]) -> tuple[str, ...]:
        """Round each embedding table, and keep that while the outputs stay near the `expected`. Name those tables."""
        steps, found = [Step.of(node) for node in self.graph.nodes], []
        tables = {name: self.graph.model.get_parameter(name).detach() for name in embedding_tables(self.graph).values()}
        for name, table in sorted(tables.items(), key=lambda item: -item[1].numel()):
            if table.shape[1] < NARROWEST_TABLE:
                continue
            exact = table.clone()
            table.copy_(torch.mul(*rounded_table(table)))
            if self._divergence(steps, expected) <= WEIGHT_SHARE * self._task.tolerance:
                found.append(name)
            else:
                table.copy_(exact)
        return tuple(found)

    def _divergence(self, steps: list[Step], expected: list[Outputs]) -> float:
        by_batch = map(self._task.divergence, self._outputs(steps), expected, map(Batch.of, self._batches))
        return sum(float(each.nan_to_num(math.inf)) for each in by_batch) / len(expected)

    def _observe_values(
        self, sample: ValueSample, reader: LinearOp | None, _: Tensor, value: Tensor, gradient: Tensor, batch: Batch
    ) -> None:
        rows = reader.unpadded(batch) if reader else None
        if reader and rows is not None:
            value, gradient = (reader.outputs(each)[rows] for each in (value, gradient))
        elif batch.padding:
            real = real_entries(value, batch) > 0
            if not real.all():
                value, gradient = value[real], gradient[real]
        sample.observe(value, gradient, len(self._batches))

    def _observe_layer(self, op: Call, x: Tensor, y: Tensor, gradient: Tensor, batch: Batch) -> None:
        moments, real = self._moments[op.name], op.unpadded(batch)
        among = torch.arange(op.positions, device=x.device) if real is None else real.nonzero()[:, 0]
        wanted = max(ROWS_PER_COLUMN * op.columns, FEWEST_ROWS) // len(self._batches) + 1
        positions = among[torch.randint(len(among), (wanted,))] if wanted < len(among) else among
        moments.add(op.rows(x, positions))
        moments.sensitivity += op.outputs(gradient)[positions].float().square().sum(0) * (len(among) / len(positions))
        self._means[op.label].append(_mean_output(op, y, batch))

    def _round(self, name: str, integer: bool) -> WeightScales:
        op, moments = self.layers[name][0], self._moments.pop(name)
        found = weight_scales(op, integer, self._fully_integer)
        scales, largest = steps_of(op, found), found.largest
        if moments.keeps_gram:
            # The mean's share of the error is the bias's to correct, where there is one.
            covariance = moments.covariance(centred=all(call.offset for call in self.layers[name]))
            by_group = op.matrix.reshape(op.groups, -1, op.columns)
            integers = compensated(by_group, scales.view(op.groups, -1), covariance, moments.rows, largest)
        else:
            integers = nearest(op.matrix, scales, largest)
        matrix = integers.reshape(op.width, -1) * scales[:, None]
        change = (op.matrix - matrix).view(op.groups, -1, op.columns)
        self._bias_errors[name] = (change @ moments.mean[:, :, None]).ravel()
        op.assign(matrix)
        return found

    def _outputs(self, steps: list[Step]) -> list[Outputs]:
        graph = self.graph
        batches = self._batches[: math.ceil(COMPARED_SAMPLES / len(self._batches[0]))]
        program, state = Program(steps, graph.outputs), graph.state()
        return [graph.outputs_in(program.run(graph.bound(batch), state)) for batch in batches]

    def _correct_biases(self, graph: IntegerGraph, scales: dict[str, ActivationScale], expected: list[Outputs]) -> None:
        """Restore every mean, or only make up for each layer's own rounding: whichever gives the `expected` outputs.

        The first usually wins. In timm's ResNet-50 its corrections feed each other, and grow from layer to layer.
        """
        divergence = partial(self._divergence, _with_rounding(graph, scales, self.graph.nodes), expected)
        offsets = [op.offset[0] for op in self.ops.values() if op.offset]
        before = [each.clone() for each in offsets]
        for name, error in self._bias_errors.items():
            for op in {_offset_key(op): op for op in self.layers[name]}.values():
                op.shift(error)
        least, local = divergence(), [each.clone() for each in offsets]
        _assign(offsets, before)
        self._restore_means(graph, scales)
        if divergence() > least:
            _assign(offsets, local)

    def _restore_means(self, graph: IntegerGraph, scales: dict[str, ActivationScale]) -> None:
        """From input to output, give each layer's outputs the means that they had in floats.

        An offset that several calls share ends with the mean of their corrections, weighted by their positions.
        """
        run = Lockstep(self.graph, partial(_with_rounding, graph, scales))
        count = max(1, MOST_BYTES // max((run.bytes_at(op.node) for op in self.ops.values()), default=1))
        for batch in self._batches[:count]:
            run.add(batch)
        positions: Counter[int] = Counter()
        for op in progress(self.ops.values(), "Correcting biases", len(self.ops)):
            run.advance(before=op.node)
            if op.offset is not None:
                inputs = (values[op.source] for values in run.batches)
                if op.node in graph.inputs:
                    inputs = (rounded(x, scales[graph.scale_of_input(op)]) for x in inputs)
                float_mean = torch.stack(self._means[op.label][:count]).mean(0)
                error = float_mean - self._mean_given(op, inputs, len(run.batches))
                positions[_offset_key(op)] += op.positions
                op.shift(error * (op.positions / positions[_offset_key(op)]))

    def _mean_given(self, op: LinearOp, inputs: Iterable[Tensor], count: int) -> Tensor:
        """Return the layer's mean output, from its inputs in the first `count` batches."""
        program, state = Program([Step.of(op.node)], [op.node]), self.graph.state()
        if op.unpadded(self._batches[0]) is not None:
            outputs = (program.run({op.source: x}, state)[op.node] for x in inputs)
            return torch.stack(list(map(partial(_mean_output, op), outputs, self._batches))).mean(0)
        # The layer is linear, so its mean output is that of its mean input.
        mean = sum(x.mean(0, keepdim=True) for x in inputs) / count
        return op.outputs(program.run({op.source: mean}, state)[op.node]).float().mean(0)


def _has_only_token_readers(node: Node, graph: IntegerGraph) -> bool:
    """Tell whether a tensor has several positions for each input, and is rounded only for Linear layers."""
    readers = [graph.ops.get(reader) for reader, sources in graph.inputs.items() if node in sources]
    is_by_input = len(shape_of(node)) > 2 and shape_of(node)[0] == shape_of(graph.graph.input)[0]
    return is_by_input and all(op and op.weight.ndim == 2 for op in readers)


def _observe_ranges(sample: ValueSample, _: Tensor, value: Tensor, gradient: Tensor, batch: Batch) -> None:
    sample.observe_ranges(value, gradient, real_entries(value, batch))


def _offset_key(op: LinearOp) -> int:
    """Return a number that is the same for the calls that share an offset."""
    return op.offset[0].data_ptr() if op.offset else 0


def _mean_output(op: LinearOp, y: Tensor, batch: Inputs) -> Tensor:
    real = op.unpadded(batch)
    return op.outputs(y)[slice(None) if real is None else real].float().mean(0)


def _with_rounding(graph: IntegerGraph, scales: dict[str, ActivationScale], nodes: Sequence[Node]) -> list[Step]:
    return [graph.with_rounding(Step.of(node), lambda x, name: rounded(x, scales[name])) for node in nodes]


def _assign(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)
