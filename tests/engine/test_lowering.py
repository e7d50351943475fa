import jax
import jax.numpy as jnp
import pytest

from t5x_lite.engine import hardware, programs
from t5x_lite.engine.limits import Shape
from t5x_lite.network import Transformer, layout
from t5x_lite.search.base import Rules
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.state import broadcast_options, replace
from tests import tiny

# No other test has these sizes, so none finds what was traced here for another backend.
CONFIG = tiny.make_config(mlp_dim=40, num_decoder_layers=1)


@pytest.mark.parametrize(
    ("precision", "operand"), [("float32", "f32"), ("bfloat16", "bf16"), ("int8", "i8")]
)
def test_the_engines_programs_lower_for_accelerators(monkeypatch, precision, operand):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    config = hardware.config_for(CONFIG, precision)
    model, search = programs.Model(Transformer(config)), BeamSearch(2, eos_id=1)

    def request(params, tokens, lengths):
        cache = programs.encode(model, params, tokens, lengths)
        inputs = replace(cache, outputs=())
        outputs = programs.prefill(model, params, inputs, cache.outputs, tokens, None, lengths)
        options = broadcast_options(2, prompt_length=3, max_length=5)
        staged, shape = replace(cache, outputs=outputs), Shape(2, 8, 8)
        state, pool = programs.admit(model, search, None, staged, options, tokens, lengths, shape)
        arguments = inputs, pool.outputs, state, Rules(), state.running, 4, 1
        return programs.run(model, search, params, *arguments, one_thread=False)[2].results.tokens

    params = layout.prediction_params(config, tiny.random_params(CONFIG), precision=precision)
    export = jax.export.export(jax.jit(request), platforms=["cuda", "tpu"])
    text = export(params, jnp.ones((2, 8), "int32"), jnp.ones(2, "int32")).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert any(f"x{operand}>, tensor" in line for line in products)
    assert all("HIGHEST" in line for line in products if "xf32>, tensor" in line)
    assert "callback" not in text.replace("callbacks.py", "")
