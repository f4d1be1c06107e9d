"""What `prune` and `frontier` share for a model that generates: its problem, its searches and its results."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from prunelab.api.language.measuring import Bench, Measured, stored
from prunelab.api.language.subject import TextSubject, target_for
from prunelab.api.options import Options
from prunelab.api.reading import ModelLike
from prunelab.api.results import PruneResult, has_collapsed
from prunelab.api.session import Session
from prunelab.artifact import Artifact
from prunelab.artifact.quantization import NumberFormat
from prunelab.data import DataLike, Feed
from prunelab.language.auto import Auto, Clocking
from prunelab.language.depth import DEPTH_METHODS
from prunelab.language.distilling import JUDGED_TOKENS, Teacher, usual_settings
from prunelab.language.examples import Corpus, Example, encoded, examples_of
from prunelab.language.figures import Verdict, affordable, shown_answers, with_answers
from prunelab.language.problem import Pruned, TextProblem
from prunelab.language.search import Search, at_precision
from prunelab.language.shapes import Shapes
from prunelab.language.vocabulary import Level, trimmed
from prunelab.methods import Budget
from prunelab.methods.auto.analysis import AutoOptions
from prunelab.structure.cost import Cost
from prunelab.structure.modules.running import device_of
from prunelab.support.clock import as_span
from prunelab.support.console import note, warn
from prunelab.support.errors import PrunelabError
from prunelab.targets.text import FEWEST_TURNS, Tokeniser
from prunelab.tasks import Generate
from prunelab.training import Trainer
from prunelab.training.allowance import Clock

KINDS = ("flops", "params", "latency")
# The original writes training answers that take as long as reading so many tokens, and searches judge on so many.
WRITTEN_TOKENS, SEARCHED_TOKENS = 2**17, 2**14
# Pricing and repairing take about as long as a pass over so many tokens.
CUTTING_TOKENS = 150_000


class Job:
    """One model with its data and its target, to be cut so many times. Making it refuses what can be refused."""

    def __init__(self, session: Session, model: ModelLike, data: DataLike, cuts: int = 1) -> None:
        self.session, self.options, self._cuts = session, session.options, cuts
        options, self._started = session.options, time.perf_counter()
        _require_settings(options)
        self._splits, self.subject = TextSubject.of(session, model, data).split()
        self.precision = NumberFormat.named(options.precision or "float32")
        self.target = target_for(self.subject.model, options, self.precision)
        note(f"Task: generate, measured in {self.target.name}")
        # What is given in 4 bits is pruned from its own 16.
        self.given = at_precision(self.subject.model, NumberFormat.FLOAT32)
        self._shapes = Shapes(self.given)
        self.problem = self._problem()

    @cached_property
    def bench(self) -> Bench:
        return Bench(self.target, self.subject.tested(self._splits.test), self.given, self.options)

    @cached_property
    def original(self) -> Measured:
        return self.bench.measured(self.given)

    @cached_property
    def auto(self) -> Auto | None:
        own = self.options.method_options
        return Auto(self.problem, own) if isinstance(own, AutoOptions) else None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started + self.problem.trainer.journal.earlier_seconds

    def resumable(self, *settings: object) -> AbstractContextManager[None]:
        trainer = self.problem.trainer
        val = trainer.feed.over(self._splits.val)
        return self.session.resumable(self.given, trainer, val, self._provenance(), self.options.timing, *settings)

    def cut(self, budget: Budget, trainer: Trainer, plans: int | None = None) -> Pruned:
        """Run the method."""
        if self.auto:
            return self.auto.run(budget, trainer, self._clocking() if budget.of_kind("latency") else None, plans)
        method = DEPTH_METHODS[self.options.chosen_method.name]
        return method(replace(self.problem, budget=budget, trainer=trainer), self.options.method_options)

    def search(self) -> tuple[Search, Bench]:
        """Return a search on validation data, in the precision that was asked for, or else in each of the target's."""
        if not self.subject.data.val:
            warn(
                "The validation samples come out of the training data, and the model may have been trained on them. "
                "The drop on new data can then be larger or smaller. Name unseen data with `--val`."
            )
        options, shapes = self.options, self.problem.shapes
        bench = Bench(self.target, self._validation(SEARCHED_TOKENS), self.given, replace(options, metric=None))
        # A library's own folder holds floats.
        precisions = [self.precision] if options.precision or options.stock else list(self.target.precisions)
        if self.auto and not options.precision and len(precisions) > 1:
            self.auto = Auto(replace(self.problem, precision=NumberFormat.Q4_0), self.auto.options)
        fewest = self.auto.planner.smallest if self.auto else shapes.cost(shapes.sizes, 1)

        def cut(budget: Budget, trainer: Trainer) -> Pruned:
            return self.cut(budget, trainer, plans=1)

        return Search(self.problem, cut, fewest.flops, precisions, bench.judged, bench.judged(self.given)), bench

    def keep_to_time(self, results: int) -> None:
        """Refuse a `--time` that is too short for the cuts, and hold back the time to measure the results."""
        problem = self.problem
        clock = problem.trainer.allowance
        if not isinstance(clock, Clock):
            return
        batch, seconds = problem.batches(1024)[-1], []
        for _ in range(2):
            started = time.monotonic()
            with problem.inference():
                problem.shapes.decoder.states(batch.ids).cpu()
            seconds.append(time.monotonic() - started)
        tokens = min(CUTTING_TOKENS, 12 * int(problem.train.lengths.sum()))
        needed = (
            clock.now(problem.trainer.journal)
            - clock.start
            + (1 + self._cuts) / 2 * tokens * min(seconds) / batch.ids.numel()
        )
        if needed > clock.end - clock.start:
            raise PrunelabError(
                f"`--time` is too short: cutting this model takes about {as_span(needed)} here, before any training. "
                f"Try `--time {as_span(2 * needed)}`."
            )
        # No result takes longer to measure than the original does.
        started = time.monotonic()
        _ = self.original
        clock.hold_back(results * (time.monotonic() - started))
        if self.options.latency:
            with self.target.running(self.given) as runner:
                started = time.monotonic()
                runner.seconds(self.bench.lengths)
                clock.hold_back((results + 1) * FEWEST_TURNS * (time.monotonic() - started))

    def result(self, pruned: Pruned, measured: Measured, original: Measured, budget: Budget) -> PruneResult:
        """Record a model that was measured on the test examples, beside the original."""
        comparison, problem = measured.beside(original), self.problem
        details = pruned.details | self._described(measured, original.verdict)
        outcome: dict[str, Any] = {
            "method": self.options.chosen_method.name,
            "task": Generate.name,
            "target": self.target.name,
            "precision": measured.model.precision,
            "budget": self._budget_report(budget, measured, original),
            "steps": pruned.steps,
            "seconds": self.seconds,
            "collapsed": has_collapsed(problem.trainer.diverged, comparison.pruned),
            "details": details,
        }
        compared_with = "given" if self.given.manifest.built_in else "unpruned"
        summary = {"speedup": None} | comparison.to_dict() | {"compared_with": compared_with} | outcome
        step = self._provenance() | {"precision": outcome["precision"], "steps": pruned.steps}
        step["training"] = asdict(pruned.training or problem.trainer.settings)
        step["data_fingerprint"] = self.subject.data.main.fingerprint()
        artifact = stored(measured.model, summary, step, self._splits.test.fingerprint())
        artifact.model.to(device_of(self.subject.given)).train(self.subject.given.training)
        return PruneResult(**vars(comparison), artifact=artifact, **outcome)

    def _problem(self) -> TextProblem:
        options, tokeniser, seed = self.options, self.subject.tokeniser, self.options.seed
        examples = examples_of(self._splits.train.limited(options.train_limit, seed), tokeniser)
        train = [each for each in examples if each.answer is not None]
        missing = [each for each in examples if each.answer is None]
        if missing:
            writes_all = options.train_limit is not None
            written = (
                with_answers(self.given, missing)
                if writes_all
                else affordable(self.given, missing, WRITTEN_TOKENS, seed)
            )
            note(f"The original wrote the answers to {len(written):,} of the {len(missing):,} prompts that had none.")
            train += written
        val, start, shapes = self._validation(2 * JUDGED_TOKENS), self.given, self._shapes
        vocabularies: list[Level] = []
        if options.method_options.trims_vocabulary:
            if options.metric:
                raise PrunelabError("The option vocabulary changes the tokens' ids, which your metric cannot know.")
            start, vocabularies = trimmed(start, [*train, *missing])
            shapes, tokeniser = Shapes(start), Tokeniser(start.manifest)
            note(f"The vocabulary keeps at most {shapes.vocabulary:,} of {self._shapes.vocabulary:,} tokens.")
        corpus, judged = (Corpus.of(encoded(each, tokeniser), seed) for each in (train, val))
        feed = Feed(corpus.samples(), start.preprocessing, self.session.device)
        chosen = options.training_options.model_dump(exclude_none=True, exclude={"decay_epochs"})
        return TextProblem(
            shapes=shapes,
            train=corpus,
            val=judged,
            teacher=Teacher(shapes.decoder, corpus, judged),
            budget=Budget(options.limits, self._shapes.cost(self._shapes.sizes, self._shapes.depth)),
            precision=self.precision,
            protect=options.patterns,
            round_to=options.round_to,
            trainer=self.session.trainer_with(replace(usual_settings(shapes.decoder, corpus), **chosen), feed),
            recovery=options.chosen_recovery,
            repairs=options.repair,
            seed=seed,
            seconds=(options.seconds or 0.0) / self._cuts,
            vocabularies=vocabularies,
        )

    def _validation(self, tokens: int) -> Sequence[Example]:
        return affordable(self.given, examples_of(self._splits.val, self.subject.tokeniser), tokens, self.options.seed)

    def _clocking(self) -> Clocking:
        lengths_of = Bench(self.target, self._validation(JUDGED_TOKENS), self.given, self.options)

        def share_of_budget(model: Artifact) -> float:
            before, after = (
                each["latency_ms"] for each in lengths_of.times([self.given, at_precision(model, self.precision)])
            )
            return float(after / _allowed_ms(self.problem.budget, before))

        return share_of_budget

    def _budget_report(self, budget: Budget, pruned: Measured, original: Measured) -> dict[str, Any]:
        before, after = original.measurement.latency_ms, pruned.measurement.latency_ms
        sizes: dict[str, tuple[float, float, float]] = {}
        if budget.of_kind("latency") and before and after:
            allowed = _allowed_ms(budget, before)
            sizes["latency"] = after / before, allowed / before, 1.0
            if any(not each.shares for each in budget.of_kind("latency")):
                sizes["latency_ms"] = after, allowed, before
            if after > allowed:
                warn(f"The budget is missed: an answer takes {after:.3g} ms, or {after / before:.1%} of the time.")
        return budget.report(Cost(pruned.measurement.flops, pruned.measurement.params), 0, sizes)

    def _described(self, measured: Measured, original: Verdict) -> dict[str, Any]:
        before, after = self._shapes, Shapes(measured.model)
        tokens, whole = after.vocabulary, before.vocabulary
        kept = {
            "layers": [after.depth, before.depth],
            "MLP units": [after.sizes.mlp, before.sizes.mlp],
            "heads": [after.sizes.heads, before.sizes.heads],
            "hidden channels": [after.sizes.hidden, before.sizes.hidden],
        }
        details: dict[str, Any] = {"kept": kept, "answers": shown_answers(original, measured.verdict)}
        return details | ({"vocabulary": {"tokens": tokens, "of": whole}} if tokens != whole else {})

    def _provenance(self) -> dict[str, Any]:
        options = self.options
        own = {"task": Generate.name, "round_to": options.round_to, "precision": self.precision.value}
        return options.provenance() | own | {"target": self.target.name, "repair": options.repair, "stock": True}


def _allowed_ms(budget: Budget, original_ms: float) -> float:
    return min(float(each.shares[0]) * original_ms if each.shares else each.count for each in budget.of_kind("latency"))


def require_method(name: str) -> None:
    if name != "auto" and name not in DEPTH_METHODS:
        raise PrunelabError(
            f"{name} does not prune a model that generates. These do: auto, {', '.join(DEPTH_METHODS)}."
        )


def _require_settings(options: Options) -> None:
    require_method(options.chosen_method.name)
    if options.chosen_recovery == "tofd":
        raise PrunelabError("`--recovery tofd` needs a classifier. Use `--recovery distill`.")
    for limit in options.limits:
        if limit.kind not in KINDS:
            raise PrunelabError(f"A model that generates takes budgets in {', '.join(KINDS)}, and not in {limit.kind}.")
