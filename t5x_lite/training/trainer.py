"""One training step: gradients, accumulated over microbatches, then the optimiser's update."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from t5x_lite.backends import meshes
from t5x_lite.base.checks import check_float, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.types import Batch, Params, PyTree
from t5x_lite.training import placement
from t5x_lite.training.optimizers import Adafactor, Optimizer
from t5x_lite.training.schedules import Schedule

if TYPE_CHECKING:
    from t5x_lite.models import EncoderDecoderModel

Metrics = dict[str, Float[Array, ""]]


@struct.dataclass
class TrainState:
    step: Int[Array, ""]
    params: Params
    optimizer_state: PyTree


class Trainer:
    """The compiled steps of one model on one mesh.

    Attributes:
        train_step: `(state, batch, key) -> (state, metrics)`. It consumes `state`. Dropout depends
            only on `key` and the step, so a resumed run draws what an unbroken one would.
        eval_step: `(params, batch) -> metrics`, without dropout.
        abstract_state: The state's shapes and shardings.
    """

    def __init__(
        self,
        model: "EncoderDecoderModel",
        learning_rate_fn: Schedule,
        num_microbatches: int | None = None,
        *,
        mesh: Mesh | None = None,
    ) -> None:
        _check(model)
        if not callable(learning_rate_fn):
            raise InputError(
                f"learning_rate_fn is {learning_rate_fn!r}; give a function of the step, such as "
                "@utils.create_learning_rate_scheduler()."
            )
        self._model = model
        self._learning_rate_fn = learning_rate_fn
        self._num_microbatches = check_int("num_microbatches", num_microbatches or 1, minimum=1)
        self._mesh = meshes.make_mesh(1) if mesh is None else mesh
        self._optimizer: Optimizer = model.optimizer_def or Adafactor()
        model.module.config.check_partitions(self._mesh.shape["model"])
        replicated = meshes.named_sharding(self._mesh, ())
        params = placement.abstract_params(model.module.config, self._mesh)
        slots = jax.eval_shape(self._optimizer(0.0).init, params)
        self.abstract_state = TrainState(
            jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated),  # type: ignore[arg-type]
            params,
            placement.place_optimizer_state(slots, params, self._mesh),
        )
        self._shardings = jax.tree.map(lambda like: like.sharding, self.abstract_state)
        self.train_step = jax.jit(
            self._train_step, donate_argnums=0, out_shardings=(self._shardings, replicated)
        )
        self.eval_step = jax.jit(self._eval_step, out_shardings=replicated)

    def check_batch_size(self, batch_size: int) -> None:
        copies = self._mesh.shape["data"]
        if batch_size % (copies * self._num_microbatches):
            raise InputError(
                f"The batch size, {batch_size}, must be a multiple of the data-parallel devices "
                f"({copies}) times num_microbatches ({self._num_microbatches})."
            )

    def check_first_step(self, step: int) -> None:
        if isinstance(self._optimizer, Adafactor):
            self._optimizer.check_first_step(step)

    def state_from(self, params: Params, step: int = 0) -> TrainState:
        """A fresh optimiser around a copy of `params`, whose leaves may be a checkpoint's."""
        placed = jax.tree.map(placement.read_into_shards, dict(params), self.abstract_state.params)
        return self._start(placed, step)

    def random_state(self, key: Array) -> TrainState:
        initialise = jax.jit(self._model.init_params, out_shardings=self._shardings.params)
        return self._start(initialise(key), 0)

    def resumed_state(self, params: Params, optimizer_state: PyTree, step: int) -> TrainState:
        count = jax.device_put(jnp.int32(step), self._shardings.step)
        return TrainState(count, params, optimizer_state)

    def _start(self, params: Params, step: int) -> TrainState:
        slots = jax.jit(self._optimizer(0.0).init, out_shardings=self._shardings.optimizer_state)
        return self.resumed_state(params, slots(params), step)

    def _train_step(
        self, state: TrainState, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        gradients, metrics = self._gradients(
            state.params, batch, jax.random.fold_in(key, state.step)
        )
        learning_rate = self._learning_rate_fn(state.step)
        updates, slots = self._optimizer(learning_rate).update(
            gradients, state.optimizer_state, state.params
        )
        state = TrainState(state.step + 1, optax.apply_updates(state.params, updates), slots)
        return state, {**metrics, "learning_rate": learning_rate}

    def _gradients(self, params: Params, batch: Batch, key: Array) -> tuple[Params, Metrics]:
        """The loss is a sum over tokens, so the microbatches' gradients add up to the batch's."""
        of_batch = functools.partial(jax.grad(self._model.loss_fn, has_aux=True), params)
        return self._sum_over_microbatches(of_batch, batch, key)

    def _eval_step(self, params: Params, batch: Batch) -> Metrics:
        return self._sum_over_microbatches(
            lambda rows, _: self._model.loss_fn(params, rows, None)[1], batch, jax.random.key(0)
        )

    def _sum_over_microbatches(self, function: Any, batch: Batch, key: Array) -> Any:
        count = self._num_microbatches
        if count == 1:
            return function(batch, key)
        # Taking every count-th row leaves each row on the device that has it.
        split = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], split), key)

        def add(total: Any, microbatch: tuple[Batch, Array]) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, function(*microbatch)), None

        zeros = jax.tree.map(jnp.zeros_like, shapes)
        return jax.lax.scan(add, zeros, (split, jax.random.split(key, count)))[0]


def _check(model: "EncoderDecoderModel") -> None:
    check_float("Z_LOSS", model.z_loss, minimum=0)
    if isinstance(model.loss_normalizing_factor, str):
        raise InputError(
            f"LOSS_NORMALIZING_FACTOR is {model.loss_normalizing_factor!r}; give a number or "
            "None. Adafactor and AdamW take the same steps whatever the scale of the loss."
        )
    if model.loss_normalizing_factor is not None:
        check_float("LOSS_NORMALIZING_FACTOR", model.loss_normalizing_factor, minimum=0)
    optimizer = model.optimizer_def
    if optimizer is not None and (not callable(optimizer) or isinstance(optimizer, type)):
        raise InputError(
            f"OPTIMIZER is {optimizer!r}. Give a function from a learning rate to an Optax "
            "transformation; in gin, @adafactor.Adafactor() or @optax.adamw (without brackets)."
        )
