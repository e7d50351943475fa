"""The ready-made task: users' JSON Lines, CSV and TSV files."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

from t5x_lite.base.checks import check_flag, check_path
from t5x_lite.base.errors import InputError
from t5x_lite.base.prefixes import lacks_prefix
from t5x_lite.data import metrics
from t5x_lite.data.vocabularies import FramedVocabulary
from t5x_lite.readers import Decoding, Row, read_rows
from t5x_lite.vocabulary import Vocabulary

Columns = dict[str, list[str]]
# The readers' advice names the flags of the t5x-lite command.
_JOB_FLAGS = {
    "--no-quotes": "--gin.FileTask.quotes=False",
    "--sheet ": "--gin.FileTask.sheet=",
    ", or pass --input-format": "",
    " (text, if each line is an input)": "",
}


def file_setting(split: str) -> str:
    """Returns the macro or the binding that names a split's file."""
    has_macro = split in ("train", "validation", "test")
    return f"{split.upper()}_FILE" if has_macro else f"data.FileTask.files[{split!r}]"


@dataclasses.dataclass(frozen=True)
class FileTask:
    """Describes a task with one file for each split. A job registers it with seqio.

    A target is the whole output, so it starts with its row's prompt. The metrics compare only
    what follows the prompt.

    Attributes:
        files: The file of each split. A split whose file is None does not exist.
        input_prefix: Put before each input that does not start with it, such as "summarize: ".
        metric_fns: seqio metrics. By default, exact match and sacreBLEU.
        encoding: The files' encoding, if it is not UTF-8. A byte-order mark overrides it.
        quotes: False if the quotes in a table are plain text.
        source_language, target_language: The model's own codes, if it has any.
        sheet: The sheet to read, where several of a workbook's have the columns.
    """

    files: Mapping[str, str | None]
    _: dataclasses.KW_ONLY
    name: str = "files"
    input_column: str = "input"
    target_column: str = "target"
    prompt_column: str | None = None
    input_prefix: str = ""
    metric_fns: Sequence[Callable[..., Mapping[str, Any]]] = (metrics.exact_match, metrics.bleu)
    encoding: str | None = None
    quotes: bool = True
    source_language: str | None = None
    target_language: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.files, Mapping):
            raise InputError(f"FileTask.files is {self.files!r}; write it as {{'train': 'a.csv'}}.")
        for split in self.splits:
            check_path(file_setting(split), self.files[split])
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.]+", self.name):
            raise InputError(f"FileTask.name is {self.name!r}; use letters, digits, _ and . only.")
        check_flag("FileTask.quotes", self.quotes)
        if not isinstance(self.metric_fns, Sequence) or not all(map(callable, self.metric_fns)):
            raise InputError(
                f"FileTask.metric_fns is {self.metric_fns!r}; give a list of functions, such as "
                "[@data.exact_match]."
            )
        for name in ("input_column", "target_column", "prompt_column", "input_prefix"):
            value = getattr(self, name)
            if not isinstance(value, str) and (name, value) != ("prompt_column", None):
                raise InputError(f"{name.upper()} is {value!r}; give a string, in quotes.")

    @property
    def splits(self) -> list[str]:
        return [split for split, path in self.files.items() if path is not None]

    def read(self, split: str, *, needs_targets: bool = True) -> Columns:
        """Reads the texts of a split, by feature."""
        path = str(self.files[split])
        columns = {"inputs": self.input_column, "targets": self.target_column}
        if self.prompt_column is not None:
            columns["prompts"] = self.prompt_column
        required = [self.input_column, self.target_column] if needs_targets else [self.input_column]
        optional = [column for column in columns.values() if column not in required]
        texts: Columns = {feature: [] for feature in columns}
        found: set[str] = set()
        for row in self._rows(path, required, optional):
            found.update(row.columns)
            values = {feature: row[column] for feature, column in columns.items()}
            prompt = values.get("prompts", "").strip()
            if needs_targets and not values["targets"].lstrip().startswith(prompt):
                raise InputError(
                    f"{path}, line {row.line}: the target does not start with the prompt. "
                    "A target is the whole output, prompt included."
                )
            if lacks_prefix(values["inputs"], self.input_prefix):
                values["inputs"] = self.input_prefix + values["inputs"]
            for feature, text in values.items():
                texts[feature].append(text)
        if not texts["inputs"]:
            raise InputError(f"{path} has no rows.")
        if self.prompt_column is not None and self.prompt_column not in found:
            raise InputError(
                f"{path}: no column is named {self.prompt_column!r}; found "
                f"{', '.join(map(repr, sorted(found)))}. Correct PROMPT_COLUMN."
            )
        return texts

    def _rows(self, path: str, required: list[str], optional: list[str]) -> Iterator[Row]:
        try:
            yield from read_rows(
                path,
                required=required,
                optional=optional,
                chosen_by={self.input_column: "INPUT_COLUMN", self.target_column: "TARGET_COLUMN"},
                decoding=Decoding(self.encoding, option="--gin.FileTask.encoding="),
                quotes=self.quotes,
                sheet=self.sheet,
            )
        except InputError as error:
            message = str(error)
            for flag, ours in _JOB_FLAGS.items():
                message = message.replace(flag, ours)
            raise InputError(message) from None

    def vocabulary_to_train(self, split: str, base: Vocabulary, vocab_size: int) -> Vocabulary:
        """Adds the spare characters to `base` if the split has any. Untrained, they do harm."""
        spare = base.with_spare_characters(vocab_size)
        used = set().union(*(text for texts in self.read(split).values() for text in texts))
        teaches = any(token >= base.vocab_size for c in used for token in spare.encode(c))
        return spare if teaches else base

    def vocabulary_for_target(self, base: Vocabulary) -> Vocabulary:
        """Gives `base` the start and forced tokens of the target language."""
        framing = base.framing(self.source_language, self.target_language)
        special = dataclasses.replace(
            base.special_tokens, start=framing.start, forced_first=framing.forced_first
        )
        return base.with_special_tokens(special)

    def register(self, vocabulary: Vocabulary, *, needs_targets: bool = True) -> seqio.Task:
        """Adds the task to seqio's registry, in place of any other of its name."""
        framing = vocabulary.framing(self.source_language, self.target_language)
        wrapped = {
            "inputs": FramedVocabulary(
                vocabulary.source, framing.before_input, framing.after_input
            ),
            "targets": FramedVocabulary(vocabulary, framing.forced_first, [vocabulary.eos_id]),
        }
        read = functools.partial(self.read, needs_targets=needs_targets)
        seqio.TaskRegistry.remove(self.name)
        return seqio.TaskRegistry.add(
            self.name,
            source=_TokenizedSource(self.splits, read, wrapped),
            output_features={name: seqio.Feature(each) for name, each in wrapped.items()},
            preprocessors=[seqio.preprocessors.append_eos_after_trim],
            postprocess_fn=functools.partial(_after_prompt, vocabulary),
            metric_fns=list(self.metric_fns),
            shuffle_buffer_size=None,
        )


class _TokenizedSource(seqio.DataSource):
    """Holds a split in memory, and shuffles all of it: files are often sorted by label."""

    def __init__(
        self,
        splits: Sequence[str],
        read: Callable[[str], Columns],
        vocabularies: Mapping[str, FramedVocabulary],
    ) -> None:
        super().__init__(splits, caching_permitted=False, performs_internal_shuffling=True)
        self._read = read
        self._vocabularies = vocabularies
        self._tensors: dict[str, dict[str, Any]] = {}

    @property
    def supports_arbitrary_sharding(self) -> bool:
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        return [split]

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: seqio.ShardInfo | None = None,
        **unused: Any,
    ) -> tf.data.Dataset:
        if split not in self._tensors:
            self._tensors[split] = self._tokenize(self._read(split))
        dataset = tf.data.Dataset.from_tensor_slices(self._tensors[split])
        # The slices of a ragged tensor become ordinary tensors only when they are mapped.
        dataset = dataset.map(dict)
        if shuffle:
            dataset = dataset.shuffle(dataset.cardinality(), seed=seed)
        return dataset.shard(shard_info.num_shards, shard_info.index) if shard_info else dataset

    def _tokenize(self, columns: Columns) -> dict[str, Any]:
        tensors = {}
        for feature, texts in columns.items():
            vocabulary = self._vocabularies["inputs" if feature == "inputs" else "targets"]
            rows = [vocabulary.encode(text) for text in texts]
            tensors[f"{feature}_pretokenized"] = tf.constant(texts)
            tensors[feature] = tf.RaggedTensor.from_row_lengths(
                tf.constant([token for row in rows for token in row], tf.int32),
                [len(row) for row in rows],
            )
        return tensors


def _after_prompt(
    vocabulary: Vocabulary, text: str | list[str], example: Mapping[str, Any], is_target: bool
) -> str:
    best = text if isinstance(text, str) else text[-1]
    if "prompts" not in example:
        return best
    # A prediction spells the prompt as the vocabulary does.
    written = example["prompts_pretokenized"].decode()
    prompt = written if is_target else vocabulary.decode(example["prompts"].tolist())
    return best.lstrip().removeprefix(prompt.strip()).lstrip()
