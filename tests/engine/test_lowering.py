import jax
import jax.numpy as jnp
import pytest

from t5x_lite.backends.xla import XlaBackend
from t5x_lite.base.state import replace
from t5x_lite.engine import programs
from t5x_lite.engine.limits import Shape
from t5x_lite.network import Transformer, layout
from t5x_lite.search.base import Rules
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.state import broadcast_options
from tests import tiny

CONFIG = tiny.make_config(num_decoder_layers=1)


@pytest.mark.parametrize(
    ("precision", "operand"), [("float32", "f32"), ("bfloat16", "bf16"), ("int8", "i8")]
)
def test_the_engines_programs_lower_for_accelerators(precision, operand):
    backend = XlaBackend("gpu", precision)
    network, params = layout.for_prediction(
        Transformer(CONFIG), tiny.random_params(CONFIG), backend
    )
    search = BeamSearch(2, 1, backend)

    def request(params, tokens, lengths):
        cache = programs.encode(network, params, tokens, lengths)
        inputs = replace(cache, outputs=())
        chunk = tokens, None, lengths, None
        outputs, _ = programs.prefill(network, params, inputs, cache.outputs, *chunk)
        options = broadcast_options(2, prompt_length=3, max_length=5)
        staged, shape = replace(cache, outputs=outputs), Shape(2, 8, 8)
        state, pool = programs.insert(search, None, staged, options, tokens, lengths, shape)
        arguments = params, inputs, pool.outputs, state, Rules(), state.running, 4, 1
        return programs.decode_for(backend, False)(network, search, *arguments)[2].results.tokens

    export = jax.export.export(jax.jit(request), platforms=["cuda", "tpu"])
    text = export(params, jnp.ones((2, 8), "int32"), jnp.ones(2, "int32")).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert any(f"x{operand}>, tensor" in line for line in products)
    assert all("HIGHEST" in line for line in products if "xf32>, tensor" in line)
    assert "callback" not in text.replace("callbacks.py", "")
