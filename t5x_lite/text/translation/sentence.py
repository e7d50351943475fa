"""Answers one sentence that has placeholders, glossary keys, or a wish for its words' links."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from t5x_lite.base.errors import ConstraintError, InputError
from t5x_lite.base.options import named
from t5x_lite.engine.connections import Found
from t5x_lite.engine.request import SearchRequest
from t5x_lite.text import rounds
from t5x_lite.text.arguments import blaming
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.results import LinkedWords, Result, Word
from t5x_lite.text.rounds import Job
from t5x_lite.text.tasks import Task, TaskMaker
from t5x_lite.text.translation import languages, markup, punctuation
from t5x_lite.text.translation.aligner import Aligner, words_of
from t5x_lite.text.translation.alignment import Alignment
from t5x_lite.text.translation.glossary import Occurrence
from t5x_lite.text.translation.offsets import TracedText, edited_pieces
from t5x_lite.text.translation.placeholders import Mark, Role, find_marks
from t5x_lite.text.translation.searches import Searcher, Version
from t5x_lite.text.translation.terminology import Terminology
from t5x_lite.text.translation.values import Values
from t5x_lite.vocabulary.stand_ins import Edit, edited


class Sentence:
    """A task that takes several rounds: a free search, and then alignments and corrections.

    Attributes:
        task: The free search, or None if the sentence has nothing to translate.
        rewrites: Whether the final text may differ from that of the free search.
        aligns: Whether it will need the model's alignment heads.
    """

    def __init__(
        self,
        source: Any,
        marks: Sequence[Mark],
        prompt: Any,
        options: GenerateOptions,
        *,
        defaults: ModelDefaults,
        maker: TaskMaker,
        aligner: Aligner,
        index: int,
    ) -> None:
        """`index` is that of its input, for errors."""
        self._options, self.aligner, self._typed, self._index = options, aligner, prompt, index
        self._text = source if isinstance(source, str) else maker.text_of(source)
        bare, prompt = self._hide(marks, prompt)
        self._source, given = bare, bare.text if isinstance(source, str) else source
        has_words = any(map(str.isalpha, self._values.without_markers(bare.text)))
        is_translation = bool(options.split_sentences and options.placeholders)
        is_copied = bool(marks or is_translation) and not (has_words or self._typed)
        self.task: Task | None = None if is_copied else maker.task(given, prompt, options, defaults)
        if given is source and not isinstance(source, str):  # Its ids have any prefix already.
            options = dataclasses.replace(options, prefix="")
        # The server's check of what is made is only for a call's first requests.
        later = dataclasses.replace(maker, on_made=lambda requests: None)
        self._searcher = Searcher(later, prompt, options, defaults, self._values)
        own, target = languages.pair_of(
            maker.vocabulary.source.languages,
            options.source_language,
            options.target_language,
            maker.prefix(options, self._text) + self._text,
        )
        keys = _unbanned(options.glossary.find(bare.text, own), options) if options.glossary else []
        self._terminology = Terminology(keys, target, self._searcher, aligner) if keys else None
        self._is_fragment = is_translation and punctuation.is_fragment(bare.text)
        self.rewrites = (
            bool(keys)
            or self._is_fragment
            or bare.text != self._text
            or (isinstance(prompt, str) and prompt != self._typed)
            or is_copied
        )
        has_markup = self._markup is not None and self._markup.needs_alignment
        self.aligns = not is_copied and bool(options.align or keys or has_markup)

    def _hide(self, marks: Sequence[Mark], prompt: Any) -> tuple[TracedText, Any]:
        """Returns the input and the prompt as the model gets them."""
        text, options = self._text, self._options
        if not options.placeholders:
            self._markup, self._values = None, Values.of(text, (), "")
            return TracedText.of(text), prompt
        if not isinstance(prompt, str | None):
            raise InputError(f"has ids as its prompt, but {named('placeholders')} needs text.")
        typed = find_marks(options.pattern, prompt, is_whole=False) if prompt else []
        self._markup = markup.Markup(text, marks, typed)
        typed = self._markup.typed
        keys = options.glossary.find(text) if options.glossary and self._markup.values else []
        terms = [*(key.forms for key in keys), *(options.terms.required if options.terms else ())]
        # The digit stands for the marker's own, which could follow a prompt's last letter.
        others = " ".join([f"{prompt or ''}0", *(form for forms in terms for form in forms)])
        self._values = Values.of(text, self._markup.values, others)
        if prompt:
            values = self._values.hiding_in_prompt(
                prompt, [m for m in typed if m.role == Role.VALUE]
            )
            prompt = edited(prompt, sorted([*markup.hiding(prompt, typed, strip=False), *values]))
        edits = sorted([*self._markup.hiding, *self._values.hiding()])
        return TracedText.of(text).edited(edits), prompt

    def simplified(self) -> "Sentence | Task":
        """Returns the plain task, if later rounds would have nothing to do."""
        return self if self.rewrites or self.aligns or self.task is None else self.task

    @property
    def requests(self) -> list[SearchRequest]:
        """Those of the first round."""
        return self.task.requests if self.task else []

    def finish(self, found: Found) -> Job[Result]:
        """Runs the later rounds, given the outputs of `requests`."""
        if self.task is None:
            return _copied(self._text, has_words=self._options.align)
        searcher = self._searcher
        with blaming(self._index):
            versions = yield from searcher.versions(
                self._source, self.task, found, searcher.options, searcher.prompt
            )
            results = yield from rounds.together([self._finished(each) for each in versions])
        return dataclasses.replace(results[0], hypotheses=results)

    def _finished(self, version: Version) -> Job[Result]:
        alignment: Alignment | None = None
        log_probs: list[float] = []
        if self._terminology:
            alignment, log_probs = yield from self._aligned(version)
            free, version = version, (yield from self._terminology.apply(version, alignment))
            alignment = alignment if version is free else None
        has_markup = self._markup is not None and self._markup.needs_alignment
        if alignment is None and (self._options.align or has_markup):
            alignment, log_probs = yield from self._aligned(version)
        result = self._restored(version, alignment)
        if alignment is None or not self._options.align:
            return result
        return dataclasses.replace(result, words=self._words(version, alignment, log_probs))

    def _aligned(self, version: Version) -> Job[tuple[Alignment, list[float]]]:
        """A prompt's words need a scoring pass, and so do those that were kept in a correction."""
        known, ids = version.result.token_log_probs, version.pair.output_ids
        is_corrected = version.source is not self._source
        scores = self._options.align and (is_corrected or len(known) != len(ids))
        alignment, log_probs = yield from self.aligner.align(version.pair, scores=scores)
        return alignment, log_probs if scores else known

    def _restored(self, version: Version, alignment: Alignment | None) -> Result:
        result, typed = version.result, version.typed
        if self._markup is None:
            return result
        tags = self._markup.restoring(result.text, typed, version.source, alignment)
        edits = list(self._values.restoring(result.text))
        if self._is_fragment:
            edits += punctuation.mending(self._source.text, result.text)
        edits = _merged(edits, tags, typed)
        pieces = edited_pieces(result.pieces, edits)
        completion = "".join(pieces)
        text = (self._typed or "") + completion
        return dataclasses.replace(result, text=text, completion=completion, pieces=pieces)

    def _words(self, version: Version, alignment: Alignment, log_probs: list[float]) -> list[Word]:
        words = words_of(alignment, log_probs, version.source.origins_of(alignment.source.words))
        shown = (dataclasses.replace(word, text=self._values.restored(word.text)) for word in words)
        return LinkedWords((word for word in shown if word.text), self._text)


def _merged(changes: Sequence[Edit], markup: Sequence[Edit], typed: int) -> list[Edit]:
    """Puts changes to the text in order with the markup's edits, as offsets into the completion.

    A value may have taken the space beside it, and a tag in that stretch moves to its edge.
    """
    *inner, trail = markup
    new = [edit for edit in changes if edit.end > typed]
    merged, position = [], typed
    for start, end, text in [
        *sorted([*inner, *new], key=lambda edit: edit.start + edit.end),
        trail,
    ]:
        start, position = max(start, position), max(end, position)
        merged.append(Edit(start - typed, position - typed, text))
    return merged


def _unbanned(keys: list[Occurrence], options: GenerateOptions) -> list[Occurrence]:
    banned = options.terms.banned if options.terms else ()
    for index, key in enumerate(keys):
        if not (forms := tuple(form for form in key.forms if form not in banned)):
            raise ConstraintError(
                f"cannot have its terms. {key.forms[0]!r} is required and banned. Leave one out."
            )
        if forms != key.forms:
            keys[index] = key._replace(forms=forms, stand_in=forms[0])
    return keys


def _copied(text: str, *, has_words: bool) -> Result:
    result = Result(
        text=text,
        completion=text,
        tokens=[],
        token_log_probs=[],
        log_prob=0.0,
        score=0.0,
        finish_reason="eos",
        words=[] if has_words else None,
    )
    return dataclasses.replace(result, hypotheses=[result])
