"""A callable for Ray Data's `map_batches`. Ray schedules the work, and retries it."""

import dataclasses
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from t5x_lite.base import extras
from t5x_lite.base.checks import check_choice
from t5x_lite.base.errors import InputError

try:
    import pyarrow as pa
except ImportError:
    raise extras.missing("pyarrow", "ray") from None

__all__ = ["BatchPredictor"]

# The fields of `Result` that become columns. Their types are fixed, so all batches have one schema.
_FIELDS = {
    "log_prob": pa.float64(),
    "finish_reason": pa.string(),
    "truncated": pa.bool_(),
    "unknown": pa.string(),
}
# JAX's own default for a whole GPU.
_GPU_MEMORY_FRACTION = 0.75


class BatchPredictor:
    """Loads one `Predictor` in each actor, and adds the results' columns to each batch.

    Args:
        model: A hub name, or a path that every node can read.
        method: "generate" or "translate".
        output_column: The column for the text. The others are `<output_column>_log_prob` and so on.
        option_columns: Options that each row has its own value of, as `{"prompts": "start"}`.
        model_options: The keywords of `Predictor.from_pretrained`.
        options: The keywords of the method.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        method: str = "generate",
        input_column: str = "input",
        output_column: str = "output",
        option_columns: Mapping[str, str] | None = None,
        model_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_choice("method", method, ("generate", "translate"))
        if (resources := _assigned_resources()) is not None:
            _keep_to(resources)
        from t5x_lite.text.options import GenerateOptions
        from t5x_lite.text.predictor import Predictor

        by_row = [f.name for f in dataclasses.fields(GenerateOptions) if f.metadata["per_input"]]
        for name in option_columns or ():
            check_choice("A key of option_columns", name, ["prompts", *by_row])
        self.predictor = Predictor.from_pretrained(model, **(model_options or {}))
        self._method = getattr(self.predictor, method)
        self._input_column, self._output_column = input_column, output_column
        self._option_columns = dict(option_columns or {})
        self._options = {"progress": False} | options
        self._options_have_worked = False

    def __call__(self, batch: Any) -> "pa.Table":
        """Returns the batch with new columns. A bad row has nulls in them, and its error."""
        table = pa.table(batch)
        names = [self._output_column, *(f"{self._output_column}_{f}" for f in (*_FIELDS, "error"))]
        self._check_columns(table.column_names, names)
        answers = self._answers(
            table[self._input_column].to_pylist(),
            {option: table[name].to_pylist() for option, name in self._option_columns.items()},
        )
        columns = [
            pa.array([None if isinstance(x, str) else getattr(x, field) for x in answers], kind)
            for field, kind in ({"text": pa.string()} | _FIELDS).items()
        ]
        columns.append(pa.array([x if isinstance(x, str) else None for x in answers], pa.string()))
        for name, column in zip(names, columns, strict=True):
            table = table.append_column(name, column)
        return table

    def _check_columns(self, present: list[str], new: list[str]) -> None:
        for name in (self._input_column, *self._option_columns.values()):
            if name not in present:
                raise InputError(
                    f"No column is named {name!r}; found {', '.join(map(repr, present))}. Correct "
                    "input_column or option_columns."
                )
        if taken := [name for name in new if name in present]:
            raise InputError(f"The data has a column {taken[0]!r} already. Set output_column.")

    def _answers(self, inputs: list[Any], own: dict[str, list[Any]]) -> list[Any]:
        """Returns each row's `Result`, or the message of its error."""
        if "hints" in own:  # A list of strings would be one value for all the rows.
            own["hints"] = [[x] if isinstance(x, str) else x for x in own["hints"]]
        answers: list[Any] = [
            f"The input is {'missing' if x is None else 'not text'}." for x in inputs
        ]
        rows = [row for row, source in enumerate(inputs) if isinstance(source, str)]

        def keywords(chosen: list[int]) -> dict[str, Any]:
            return self._options | {name: [x[row] for row in chosen] for name, x in own.items()}

        # A call checks its rows in order before it runs any. Those that have passed go last in
        # the next call, so that each is checked at most twice, and all run in one batch.
        while rows:
            try:
                results = self._method([inputs[row] for row in rows], **keywords(rows))
            except InputError as error:
                if error.index is None:
                    raise
                self._check_shared_options(error)
                answers[rows[error.index]] = f"The input {error.problem}"
                rows = rows[error.index + 1 :] + rows[: error.index]
            else:
                for row, result in zip(rows, results, strict=True):
                    answers[row] = result
                break
        return answers

    def _check_shared_options(self, of_row: InputError) -> None:
        """Fails the job for a mistake in the options, which would otherwise fail every row."""
        if self._options_have_worked:
            return
        # An option that only the rows have is no mistake to leave out.
        if not any(name in of_row.problem for name in self._option_columns):
            try:
                self._method("1", **self._options)
            except InputError as error:
                if error.problem == of_row.problem:
                    raise InputError(f"Every input {error.problem}") from None
            self._options_have_worked = True


def _assigned_resources() -> Mapping[str, float] | None:
    """What Ray gave this actor, or None outside one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or not ray.get_runtime_context().get_actor_id():
        return None
    return ray.get_runtime_context().get_assigned_resources()


def _keep_to(resources: Mapping[str, float]) -> None:
    """Ray only counts cores and memory. Unless JAX is told, each actor would take all of them."""
    import jax

    os.environ.setdefault("PJRT_NPROC", str(max(math.floor(resources.get("CPU", 0)), 1)))
    if share := resources.get("GPU", 0):  # Ray has hidden the other GPUs.
        fraction = _GPU_MEMORY_FRACTION * min(share, 1)
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{fraction:.3f}")
    elif not resources.get("TPU"):
        jax.config.update("jax_platforms", "cpu")
