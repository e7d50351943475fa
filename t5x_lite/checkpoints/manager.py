"""Saving and restoring a training run, so that a kill at any moment loses nothing."""

import copy
import dataclasses
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from t5x_lite.base.errors import CheckpointError, FileError
from t5x_lite.base.types import Params, PyTree
from t5x_lite.checkpoints.checkpoint import LazyArray, TreePath
from t5x_lite.checkpoints.folders import checkpoints_by_step, name_some
from t5x_lite.checkpoints.formats import own_adapter, own_format, stored_arrays, stored_vocabulary
from t5x_lite.network.config import ModelConfig
from t5x_lite.vocabulary import Vocabulary

_DELETING = ".deleting"
_LEFTOVER = re.compile(r"checkpoint_[0-9]+\.(orbax-checkpoint-tmp.*|deleting)")


class TrainingCheckpoints:
    """The `checkpoint_<step>` folders of one model directory.

    With several processes, all of them make the same calls, on a directory that they share.
    `keep` is how many of the latest checkpoints stay; by default, all.

    Attributes:
        generation, prefix, adapter: Saved with the model. `restore` brings back `generation`.
    """

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        *,
        config: ModelConfig,
        vocabulary: Vocabulary,
        keep: int | None = None,
    ) -> None:
        stored_vocabulary.to_json(vocabulary)  # Fails now, not at the first save.
        self.model_dir = Path(model_dir).expanduser().absolute()
        self._config, self._vocabulary, self._keep = config, vocabulary, keep
        self.generation: Mapping[str, Any] = {}
        self.prefix = ""
        self.adapter: own_adapter.Record | None = None
        self._checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())

    def in_subfolder(self, name: str, *, keep: int) -> Self:
        """A second series of checkpoints of the same model. Closing this one closes both."""
        other = copy.copy(self)
        other.model_dir, other._keep = self.model_dir / name, keep
        if self.adapter is not None and (path := self.adapter.base_relative_path):
            other.adapter = dataclasses.replace(self.adapter, base_relative_path=f"../{path}")
        return other

    def steps(self) -> list[int]:
        return list(checkpoints_by_step(self.model_dir))

    def latest_step(self) -> int | None:
        return max(self.steps(), default=None)

    def save(
        self, step: int, params: Params, optimizer_state: PyTree, extra: Mapping[str, Any]
    ) -> None:
        """Writes a checkpoint, and has finished with the arrays on return. `extra` is JSON."""
        path = self.model_dir / f"checkpoint_{step}"
        if step in self.steps():
            raise CheckpointError(
                f"{path} exists, and a checkpoint is never overwritten. "
                "Use another model directory, or remove it."
            )
        description = own_format.Description(
            step, self._config, self._vocabulary, extra, self.generation, self.prefix, self.adapter
        )
        arrays = jax.tree.map(_saveable, _stored_tree(params, optimizer_state))
        items: dict[str, Any] = {
            own_format.ARRAYS_ITEM: ocp.args.PyTreeSave(arrays),
            own_format.DESCRIPTION_ITEM: ocp.args.JsonSave(description.to_json()),
        }
        self._tidy(keep=None)
        try:
            self._checkpointer.save(path, args=ocp.args.Composite(**items))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            reason = str(error).partition(" [")[0]
            raise FileError(
                f"{path} could not be written ({reason}). Earlier checkpoints are intact."
            ) from error
        self._tidy(keep=self._keep)

    def read_description(self, step: int) -> own_format.Description:
        return own_format.read_description(self._resumable(step))

    def restore(
        self, step: int, params_like: Params, optimizer_state_like: PyTree
    ) -> tuple[Params, PyTree]:
        """Reads `(params, optimizer_state)`, each device only its shard.

        The leaves of both trees are `jax.ShapeDtypeStruct`s. Their shardings need not be those
        that the checkpoint was saved with.
        """
        path = self._resumable(step)
        description = own_format.read_description(path)
        self.generation = description.generation
        if description.vocabulary != self._vocabulary:
            raise CheckpointError(
                f"{path} was saved with another vocabulary, so this run cannot resume from it. "
                "Use the same vocabulary, or another model directory."
            )
        folder = path / own_format.ARRAYS_ITEM
        names = stored_arrays.orbax_leaves(folder).keys()
        wanted = dict(stored_arrays.flatten(_stored_tree(params_like, optimizer_state_like)))
        if differing := sorted(".".join(name) for name in names ^ wanted.keys()):
            raise _another_run(path, f"only one of them has {name_some(differing)}")
        store = stored_arrays.ArrayFolder(folder)

        def load(name: TreePath) -> jax.Array:
            return _load(store.open(".".join(name)), wanted[name], path)

        params = jax.tree.map_with_path(
            lambda keys, _: load(("target", *(key.key for key in keys))), params_like
        )
        optimizer_state = jax.tree.map_with_path(
            lambda keys, like: (
                load(("optimizer", _flat_name(keys))) if like.size else _load_empty(like)
            ),
            optimizer_state_like,
        )
        return params, optimizer_state

    def close(self) -> None:
        self._checkpointer.close()

    def _resumable(self, step: int) -> Path:
        path = checkpoints_by_step(self.model_dir).get(step)
        if path is None:
            raise CheckpointError(
                f"{self.model_dir} has no checkpoint of step {step}; its steps are {self.steps()}."
            )
        if not own_format.is_checkpoint(path):
            raise CheckpointError(
                f"{path} was not written by t5x_lite, so training cannot resume from it. "
                "Give it as the initial checkpoint, with a new model directory."
            )
        return path

    def _tidy(self, keep: int | None) -> None:
        """Removes what a killed job left, and our own checkpoints beyond the last `keep`."""
        if jax.process_index() == 0:
            ours = filter(own_format.is_checkpoint, checkpoints_by_step(self.model_dir).values())
            for path in list(ours)[:-keep] if keep else ():
                # Renamed first, so that a half-deleted checkpoint is never taken for a whole one.
                path.rename(path.with_name(path.name + _DELETING))
            for path in list(self.model_dir.glob("checkpoint_*")):
                if _LEFTOVER.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True)
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("t5x_lite checkpoints tidied")


def _flat_name(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator=".")


def _stored_tree(params: Params, optimizer_state: PyTree) -> dict[str, Any]:
    """The optimiser's arrays go by flat names, so that the format depends on no Optax class."""
    leaves = jax.tree.leaves_with_path(optimizer_state)
    slots = {_flat_name(keys): leaf for keys, leaf in leaves if 0 not in np.shape(leaf)}
    return {"target": params, "optimizer": slots} if slots else {"target": params}


def _saveable(leaf: Any) -> Any:
    """Orbax refuses a JAX array that only one of several processes knows of."""
    if isinstance(leaf, jax.Array) and not (jax.process_count() > 1 and leaf.is_fully_addressable):
        return leaf
    return np.asarray(leaf)


def _load(stored: LazyArray, like: Any, path: Path) -> jax.Array:
    if stored.shape != like.shape:
        raise _another_run(path, f"{stored.name} has shape {stored.shape}, not {like.shape}")
    if like.sharding is None:
        return jax.device_put(stored.read().astype(like.dtype, copy=False))
    return jax.make_array_from_callback(
        like.shape, like.sharding, lambda index: stored.read(index).astype(like.dtype, copy=False)
    )


def _load_empty(like: Any) -> jax.Array:
    """Orbax stores no array of size zero."""
    return jax.numpy.zeros(like.shape, like.dtype, device=like.sharding)


def _another_run(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{path} does not match this run's model and optimiser: {reason}. "
        "Use the same settings, or another model directory."
    )
