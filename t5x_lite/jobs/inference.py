"""Runs a model over many rows: through the engine, or else in batches of similar length."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from t5x_lite import backends
from t5x_lite.backends import meshes
from t5x_lite.base import buckets
from t5x_lite.base.errors import InputError
from t5x_lite.base.types import Batch, Params
from t5x_lite.data.batches import PROMPT_FEATURE, Rows, feature_widths
from t5x_lite.data.config import DatasetConfig
from t5x_lite.engine import connections
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.model import Model
from t5x_lite.engine.request import Output, Request
from t5x_lite.engine.runner import Runner
from t5x_lite.jobs.console import progress_bar
from t5x_lite.jobs.requests import BoundSearch, Outputs, score, used_lengths
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.network.layout import for_prediction
from t5x_lite.training.placement import abstract_params, place_batch

logger = logging.getLogger(__name__)

MODES = ("predict", "predict_with_aux", "score")
# Stands for a length that the data will decide. It is large, so that no limit is found too large.
_UNKNOWN_LENGTH = 2048
Advance = Callable[[int], object]


class Inference:
    """The compiled prediction and scoring of one model, for any of its checkpoints."""

    def __init__(
        self, model: EncoderDecoderModel, mesh: Mesh, *, batch_size: int, precision: str, seed: int
    ) -> None:
        self._model, self._mesh, self._seed = copy.copy(model), mesh, seed
        self._batch_size, self.max_positions = batch_size, model.module.config.max_decoder_positions
        if not callable(model.decode_fn):
            raise InputError(
                f"decode_fn is {model.decode_fn!r}; give @decoding.beam_search, "
                "@decoding.temperature_sample or a function of your own."
            )
        if batch_size % mesh.shape["data"]:
            raise InputError(
                f"The batch size, {batch_size}, must be a multiple of the data-parallel devices "
                f"({mesh.shape['data']})."
            )
        self._backend = backends.for_prediction(precision, mesh)
        self._search = BoundSearch.of(self._model)
        sharding = meshes.named_sharding(mesh, ())
        self._run = jax.jit(self._run_batch, static_argnums=0, out_shardings=sharding)

    def check_search(self, config: DatasetConfig) -> None:
        """Raises now for a setting of the search that would fail on the first rows."""
        model = copy.copy(self._model)
        model.prefill_buckets = model.decode_buckets = ()  # One loop of each kind is enough.
        unknown = self.max_positions or _UNKNOWN_LENGTH
        widths = feature_widths(model.feature_converter_cls, config, unknown)
        batch = {name: np.zeros((self._batch_size, n), np.int32) for name, n in widths.items()}
        if self._search:
            self._search.requests(
                {name: rows[:1] for name, rows in batch.items()}, jax.random.key(0)
            )
        else:
            predict = functools.partial(model.predict_batch_with_aux, rng=jax.random.key(0))
            jax.eval_shape(predict, abstract_params(model.module.config, self._mesh), batch)

    def prepare(self, params: Params) -> Params:
        """Packs a checkpoint's parameters, or those in training, for prediction."""
        readable = jax.tree.map(_readable, dict(params))
        self._model.module, packed = for_prediction(self._model.network, readable, self._backend)
        return packed

    def __call__(self, params: Params, mode: str, rows: Rows, window: int) -> Outputs:
        """Returns the tokens or scores of `rows`, in order, and the search's other outputs.

        `window` numbers the call, so that each draws its own samples, the same in every run.
        """
        key = jax.random.fold_in(jax.random.key(self._seed), window)
        with progress_bar(len(rows["encoder_input_tokens"]), "example", leave=False) as progress:
            run = self._through_engine if self._search else self._in_batches
            values, aux = run(params, mode, rows, key, progress.update)
        if mode != "score":
            _report_unfinished(values, self._model.output_vocabulary.eos_id)
        return values, aux

    def _through_engine(
        self, params: Params, mode: str, rows: Rows, key: jax.Array, advance: Advance
    ) -> Outputs:
        model = self._model
        limits = Limits(
            rows["encoder_input_tokens"].shape[1],
            rows["decoder_input_tokens"].shape[1],
            self._backend.tuning,
            model.prefill_chunk_size,
            model.prefill_buckets,
            model.decode_buckets,
            # A batch size is lowered to save memory. Otherwise the engine knows best.
            self._batch_size if self._batch_size < DatasetConfig.batch_size else None,
        )
        engine = Runner(Model(model.module, params, model.output_vocabulary), limits).start_engine()

        def run(requests: Sequence[Request]) -> list[list[Output]]:
            return list(connections.run(engine, requests, lambda _: advance(1)).values())

        assert self._search is not None
        return (
            (score(model, rows, run), {})
            if mode == "score"
            else self._search.predict(rows, key, run)
        )

    def _in_batches(
        self, params: Params, mode: str, rows: Rows, key: jax.Array, advance: Advance
    ) -> Outputs:
        padding = self._model.module.special_tokens.padding
        lengths = {"encoder": used_lengths(rows["encoder_input_tokens"] != padding)}
        if mode == "score":
            lengths["decoder"] = used_lengths(rows["decoder_loss_weights"] != 0)
        order = np.argsort(sum(lengths.values()), kind="stable")
        copies = self._mesh.shape["data"]
        size = min(self._batch_size, -(-len(order) // copies) * copies)
        outputs = []
        for start in range(0, len(order), size):
            members = order[start : start + size]
            needed = {side: int(each[members].max()) for side, each in lengths.items()}
            batch = place_batch(_cut(rows, np.resize(members, size), needed), self._mesh)
            output = self._run(mode, params, batch, jax.random.fold_in(key, start))
            outputs.append(jax.device_get(output))
            advance(len(members))
        # The rows that fill the last batch come last, so they are never picked.
        return jax.tree.map(lambda *parts: np.concatenate(parts)[order.argsort()], *outputs)

    def _run_batch(self, mode: str, params: Params, batch: Batch, key: jax.Array) -> Any:
        if mode == "score":
            return self._model.score_batch(params, batch), {}
        if PROMPT_FEATURE not in batch:
            return self._model.predict_batch_with_aux(params, batch, key)
        batch = {**batch, "decoder_input_tokens": batch[PROMPT_FEATURE]}
        return self._model.predict_batch_with_aux(params, batch, key, prompt_with_targets=True)


def _report_unfinished(tokens: np.ndarray, eos_id: int) -> None:
    best = tokens if tokens.ndim == 2 else tokens[:, -1]
    if count := int((best != eos_id).all(axis=1).sum()):
        logger.warning(
            "%d of %d predictions did not end: they reached the limit of %d tokens ('targets' in "
            "TASK_FEATURE_LENGTHS), or a dead end under the constraint.",
            *(count, *best.shape),
        )


def _cut(rows: Rows, members: np.ndarray, needed: dict[str, int]) -> Rows:
    """Takes `members`, without the padding beyond the bucket that each side needs."""
    batch = {}
    for name, values in rows.items():
        side = name.partition("_")[0]
        batch[name] = values[members]
        if side in needed:
            width = buckets.fit(buckets.automatic(values.shape[1], smallest=16), needed[side])
            batch[name] = batch[name][:, :width]
    return batch


@dataclasses.dataclass(frozen=True)
class _Gathered:
    """An array spread over processes, which is fetched whole when it is read."""

    array: jax.Array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(multihost_utils.process_allgather(self.array, tiled=True), dtype)


def _readable(leaf: Any) -> Any:
    spread = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
    return _Gathered(leaf) if spread else leaf
