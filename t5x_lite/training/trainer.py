"""One training step: gradients, accumulated over microbatches, then the optimiser's update."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from t5x_lite import backends
from t5x_lite.backends import meshes
from t5x_lite.base.checks import check_float, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.memory import trim_heap
from t5x_lite.base.state import replace
from t5x_lite.base.types import Batch, Params, PyTree
from t5x_lite.training import placement
from t5x_lite.training.optimizers import Adafactor, Optimizer
from t5x_lite.training.schedules import Schedule
from t5x_lite.training.trainable import AllWeights

if TYPE_CHECKING:
    from t5x_lite.models import EncoderDecoderModel

Metrics = dict[str, Float[Array, ""]]


@struct.dataclass
class TrainState:
    """Only `params` have gradients and optimiser state, and only they are saved."""

    step: Int[Array, ""]
    params: Params
    optimizer_state: PyTree
    frozen: Params = struct.field(default_factory=dict)


class Trainer:
    """The compiled steps of one model on one mesh. By default, it trains all the weights.

    Attributes:
        abstract_state: The state's shapes and shardings.
        trainable: The weights that it trains.
    """

    def __init__(
        self,
        model: "EncoderDecoderModel",
        learning_rate_fn: Schedule,
        num_microbatches: int | None = None,
        *,
        mesh: Mesh | None = None,
        trainable: AllWeights | None = None,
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
        self.trainable = trainable or AllWeights(model.module.config)
        replicated = meshes.named_sharding(self._mesh, ())
        params, frozen = self.trainable.abstract(self._mesh)
        slots = jax.eval_shape(self._optimizer(0.0).init, params)
        changing = TrainState(
            jax.ShapeDtypeStruct((), jnp.int32, sharding=replicated),  # type: ignore[arg-type]
            params,
            placement.place_optimizer_state(slots, params, self._mesh),
        )
        self.abstract_state = replace(changing, frozen=frozen)
        self._shardings = jax.tree.map(lambda like: like.sharding, changing)
        self._jitted_eval = jax.jit(self._eval_step, out_shardings=replicated)
        self._is_compiled = False

    @functools.cached_property
    def jitted_step(self) -> Any:
        """`(state, frozen, batch, key) -> (state, metrics)`. Only `state` is donated."""
        return jax.jit(
            self._train_step,
            donate_argnums=0,
            out_shardings=(self._shardings, meshes.named_sharding(self._mesh, ())),
            compiler_options=backends.training_options(),
        )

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

    def state_from(self, params: Params, step: int = 0, *, seed: int = 0) -> TrainState:
        """Starts from a copy of a model's `params`, whose leaves may be a checkpoint's."""
        trained, frozen = self.trainable.initial(params, seed)
        return self._start(_placed(trained, self.abstract_state.params), step, frozen)

    def random_state(self, key: Array) -> TrainState:
        initialise = jax.jit(self._model.init_params, out_shardings=self._shardings.params)
        return self._start(initialise(key), 0, {})

    def resumed_state(
        self, params: Params, optimizer_state: PyTree, step: int, frozen: Params
    ) -> TrainState:
        """`params` and `optimizer_state` are on their devices already, and `frozen` is not."""
        count = jax.device_put(jnp.int32(step), self._shardings.step)
        placed = _placed(frozen, self.abstract_state.frozen)
        return TrainState(count, params, optimizer_state, placed)

    def train_step(self, state: TrainState, batch: Batch, key: Array) -> tuple[TrainState, Metrics]:
        """Updates the weights, and consumes `state`.

        Dropout depends only on `key` and the step, so a resumed run draws the same masks.
        """
        arguments = replace(state, frozen={}), state.frozen, batch, key
        if not self._is_compiled:
            # Otherwise the memory that the compiler has freed would add to the step's peak.
            self.jitted_step.lower(*arguments).compile()
            trim_heap()
            self._is_compiled = True
        updated, metrics = self.jitted_step(*arguments)
        return replace(updated, frozen=state.frozen), metrics

    def eval_step(self, state: TrainState, batch: Batch) -> Metrics:
        """The metrics of a batch, without dropout."""
        return self._jitted_eval(state.params, state.frozen, batch)

    def _start(self, params: Params, step: int, frozen: Params) -> TrainState:
        slots = jax.jit(self._optimizer(0.0).init, out_shardings=self._shardings.optimizer_state)
        return self.resumed_state(params, slots(params), step, frozen)

    def _loss(
        self, params: Params, frozen: Params, batch: Batch, key: Array | None
    ) -> tuple[Float[Array, ""], Metrics]:
        return self._model.loss_fn(self.trainable.joined(params, frozen), batch, key)

    def _train_step(
        self, state: TrainState, frozen: Params, batch: Batch, key: Array
    ) -> tuple[TrainState, Metrics]:
        # The loss is a sum over tokens, so the microbatches' gradients add up to the batch's.
        gradients, metrics = self._sum_over_microbatches(
            functools.partial(jax.grad(self._loss, has_aux=True), state.params, frozen),
            batch,
            jax.random.fold_in(key, state.step),
        )
        learning_rate = self._learning_rate_fn(state.step)
        updates, slots = self._optimizer(learning_rate).update(
            gradients, state.optimizer_state, state.params
        )
        state = TrainState(state.step + 1, optax.apply_updates(state.params, updates), slots)
        return state, {**metrics, "learning_rate": learning_rate}

    def _eval_step(self, params: Params, frozen: Params, batch: Batch) -> Metrics:
        return self._sum_over_microbatches(
            lambda rows, _: self._loss(params, frozen, rows, None)[1], batch, jax.random.key(0)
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


def _placed(tree: Params, like: Params) -> Params:
    return jax.tree.map(placement.read_into_shards, dict(tree), like)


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
