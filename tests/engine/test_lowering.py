import re

import jax
import jax.numpy as jnp
import pytest

from t5x_lite import backends
from t5x_lite.engine import programs
from t5x_lite.engine.limits import Shape
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import Decode, Prefill, Program
from t5x_lite.network import Transformer, layout
from t5x_lite.search.kind import SearchKind
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny

CONFIG = tiny.make_config(num_decoder_layers=1)


@pytest.mark.parametrize(
    ("precision", "operand"),
    [("float32", "f32"), ("bfloat16", "bf16"), ("float16", "f16"), ("int8", "i8")],
)
def test_the_engines_programs_lower_for_accelerators(precision, operand):
    backend = backends.for_platform("tpu", precision)
    network, params = layout.for_prediction(
        Transformer(CONFIG), tiny.random_params(CONFIG), backend
    )
    model = Model(network, params, ByteVocabulary())
    program = Program(Decode, Shape(2, 8, 8), kind=SearchKind(beams=True, lanes=2))
    pool = model.new_pool(program)

    def request(params, tokens, lengths):
        cross = programs.encode(network, params, tokens, lengths, None, 8)[0]
        own, chunk = {"self_attention": pool.state["self_attention"]}, (tokens, lengths, lengths)
        prefill = Program(Prefill, program.shape)
        own, _ = programs.decoder_pass(network, prefill, params, cross, own, lengths, *chunk)
        slots = jax.tree.map(jnp.asarray, model.slots(program, [None] * 2, {}))
        arguments = params, cross, pool.state | own, slots, 4, 1
        return programs.decode(network, model.search(program), *arguments)[1].results.tokens

    export = jax.export.export(jax.jit(request), platforms=["cuda", "tpu"])
    text = export(params, jnp.ones((2, 8), "int32"), jnp.ones(2, "int32")).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert any(f"x{operand}>, tensor" in line for line in products)
    assert all("HIGHEST" in line for line in products if "xf32>, tensor" in line)
    assert "callback" not in text.replace("callbacks.py", "")


def test_a_prefill_stops_at_the_last_layers_keys_and_values():
    backend = backends.for_platform("cpu", "float32")
    network, params = layout.for_prediction(
        Transformer(CONFIG), tiny.random_params(CONFIG), backend
    )
    shape = Shape(2, 8, 8)
    decode = Program(Decode, shape, kind=SearchKind(beams=True, lanes=2))
    pool = Model(network, params, ByteVocabulary()).new_pool(decode)
    own = {"self_attention": pool.state["self_attention"]}
    tokens, lengths = jnp.ones((2, 8), "int32"), jnp.ones(2, "int32")
    cross = jax.eval_shape(lambda: programs.encode(network, params, tokens, lengths, None, 8)[0])

    def prefill(params, cross):
        arguments = params, cross, own, lengths, tokens, lengths, lengths
        return programs.decoder_pass(network, Program(Prefill, shape), *arguments)

    # JAX leaves out the arguments that no output depends on.
    used = jax.jit(prefill).lower(params, cross).compile().input_shardings[0]
    names = " ".join(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(used))
    assert "key" in names
    assert not re.search(r"\[1\]|'out'|encoder|mlp|decoder_norm|logits", names)
