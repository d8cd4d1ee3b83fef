import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

import tfrl
from tests.helpers import Toy, golden, tiny
from tfrl.base import registry
from tfrl.configs import plain
from tfrl.configs.models import resolve_model
from tfrl.models import dnc, lru
from tfrl.models.attention import RelativeAttention, sharpness
from tfrl.models.core import pack_state, unpack_state
from tfrl.models.gtrxl import Gate, GTrXL
from tfrl.models.normalizer import Normalizer, ReturnScale
from tfrl.models.recurrent import GRU, LSTM
from tfrl.ops.weights import named_variables, seeded
from tfrl.testing import check_core

CORES = {
    "lstm": functools.partial(LSTM, 6),
    "gru": functools.partial(GRU, 6),
    "lru": functools.partial(lru.LRU, 6),
    "gtrxl": functools.partial(GTrXL, memory=3, width=8, num_layers=2, num_heads=3),
    "dnc": functools.partial(dnc.DNC, units=6, num_cells=5, cell_size=3),
}


def floats(value):
    return tf.constant(value, tf.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORES)
def test_every_core_keeps_the_contract(name):
    with seeded(0):
        assert check_core(CORES[name], atol=1e-5) is None


def test_the_lru_is_a_complex_linear_recurrence():
    random, core = np.random.default_rng(0), lru.LRU(8)
    inputs, is_first = floats(random.normal(size=(9, 4, 3))), random.random((9, 4)) < 0.2
    core.build(inputs.shape)
    _, state = core(inputs, tf.constant(is_first), core.initial_state(4))
    a, h, kept = np.exp(-np.exp(core.log_rate.numpy())[:, None, None] - 1j * lru._TURNS), 0, 0
    written = core.write(inputs).numpy().reshape(9, 4, 4, 1, -1)
    for now, seen, first in zip(written, inputs.numpy(), is_first, strict=True):
        key = now[..., 32:64] + 4 * core.bias.numpy()[..., 32:]
        b = (key[..., :16] + 1j * key[..., 16:]) * now[..., 64:].swapaxes(-1, -2)
        h, kept = a * h * ~first[:, None, None, None] + b, np.where(first[:, None], seen, kept)
    np.testing.assert_allclose(state.matrices, np.concatenate([h.real, h.imag], -1), atol=1e-4)
    np.testing.assert_allclose(state.first, kept, atol=1e-6)


def test_a_core_that_was_registered_as_lru_keeps_that_name(monkeypatch):
    monkeypatch.setattr(registry, "MODELS", {})
    stored = plain.to_plain(tfrl.PPOConfig(model="lru"))
    tfrl.register_model("lru", Sum)
    assert resolve_model(tfrl.PPOConfig(model="lru").model).name is Sum
    assert isinstance(plain.from_plain(stored).model, tfrl.LRUConfig)


class Sum(keras.layers.Layer):
    """A running sum, with one fault on request."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def build(self, inputs_shape):
        self.gain = self.add_weight(inputs_shape[-1:], "ones")
        self.spare = self.add_weight((1,)) if self.fault == "spare" else None
        self.loose = tf.Variable(1.0) if self.fault == "loose" else 1.0

    def initial_state(self, batch_size):
        return tf.zeros([batch_size, 5])

    def call(self, inputs, is_first, state):
        outputs = []
        for x, first in zip(tf.unstack(inputs), tf.unstack(is_first), strict=True):
            x += tf.reduce_mean(x, 0) * (self.fault == "mix")
            x += inputs[-1] * (self.fault == "peek")
            x = tf.sqrt(tf.abs(x * self.gain)) if self.fault == "root" else x
            x = tf.numpy_function(np.copy, [x], x.dtype) + 0 * x if self.fault == "python" else x
            kept = state if self.fault == "leak" else tf.where(first[:, None], 0.0, state)
            state = kept + x * self.gain * self.loose
            outputs.append(state)
        return tf.stack(outputs), state


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("leak", "leaks across episodes"),
        ("mix", "mixes rows"),
        ("peek", "differs in a sequence"),
        ("spare", "gets no gradient"),
        ("loose", "does not track"),
        ("root", "is not finite"),
        ("python", "compile with XLA"),
    ],
)
def test_the_contract_catches_a_broken_core(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_core(Sum(fault))


def test_the_contract_refuses_a_layer_of_keras_2_as_training_does():
    legacy = type("Layer", (), {"__module__": "tf_keras.src.engine.base_layer"})
    old = type("Old", (legacy,), {"initial_state": Sum.initial_state})
    for core in (old, old(), lambda: old()):
        with pytest.raises(AssertionError, match="It is Keras 2's"):
            check_core(core)


def test_attention_matches_transformer_xl():
    data = golden("relative_attention")
    layer = RelativeAttention(data["num_heads"], data["head_dim"], reach=0)
    layer.build((None, None, data["model_dim"]))
    for name, value in data["weights"].items():
        getattr(layer, name).assign(value)
    for case in data["cases"]:
        memory = np.reshape(case["memory"], (2, case["memory_length"], data["model_dim"]))
        rows = floats(np.concatenate([memory, case["x"]], 1))
        output, _ = layer(rows, tf.constant(case["allowed"]) > 0)
        np.testing.assert_allclose(output, case["output"], atol=data["atol"], err_msg=case["name"])


@pytest.mark.parametrize("weight", ["bias", "code"])
def test_a_distances_own_weights_single_it_out(weight):
    core, inputs = GTrXL(5, 8), tf.random.stateless_normal([9, 1, 4], [0, 0])
    core.build(inputs.shape)
    attention = core.blocks[0].attention
    attention.v.assign(attention.v + 10)  # So that every query is far above zero.
    getattr(attention, weight).value[5 - 3].assign(getattr(attention, weight)[0] + 5)
    weights = core.attend(inputs, tf.zeros([9, 1], bool), core.initial_state(1))[2][0]
    for t in range(3, 9):
        np.testing.assert_allclose(weights[0, :, t, 5 + t - 3], 1, atol=1e-3)


def test_the_gate_matches_rllib():
    data, gate = golden("gru_gate"), Gate(2.0)
    w, case = data["weights"], data["cases"][0]
    gate.build((None, 8))
    gate.w_rzh.assign(np.hstack([w["w_r"], w["w_z"], w["w_h"]]))
    gate.u_rz.assign(np.hstack([w["u_r"], w["u_z"]]))
    gate.u_h.assign(w["u_h"])
    gate.bias.assign(w["bias_z"])
    output = gate(floats(case["x"]), floats(case["y"]))
    np.testing.assert_allclose(output, case["output"], atol=data["atol"])


@pytest.mark.parametrize(("layers", "reach"), [(1, 3), (2, 6)])
def test_gtrxl_sees_exactly_its_window(layers, reach):
    core, inputs = GTrXL(3, 8, layers, gate_bias=0), tf.random.stateless_normal([10, 1, 4], [0, 0])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        last = core(inputs, tf.zeros([10, 1], tf.bool), core.initial_state(1))[0][-1]
    seen = np.abs(tape.gradient(last, inputs)).sum((1, 2)) > 0
    assert seen.tolist() == [t >= 9 - reach for t in range(10)]


def test_memory_access_matches_the_dnc_package():
    for case in golden("dnc_access")["cases"]:
        state = dnc.AccessState(**{k: floats(v) for k, v in case["initial_state"].items()})
        for step in range(len(case["interface"]["write_key"])):
            ask = dnc.Interface(**{k: floats(v[step]) for k, v in case["interface"].items()})
            reads, state = dnc.access(ask, state)
            got = state._asdict() | {
                "read_vectors": reads,
                "allocation": dnc.allocation(state.usage),
            }
            for name, expected in case["expected"].items():
                np.testing.assert_allclose(
                    got[name], expected[step], atol=case["atol"], err_msg=name
                )


def test_the_dnc_feeds_each_steps_reads_to_its_controller():
    core, inputs = CORES["dnc"](), tf.random.stateless_normal([2, 1, 4], [0, 0])
    flags = tf.zeros([2, 1], tf.bool)
    before = core(inputs, flags, core.initial_state(1))[1].controller.hidden
    core.interface_bias.assign_add(tf.ones_like(core.interface_bias))  # Changes only the memory.
    assert not np.allclose(before, core(inputs, flags, core.initial_state(1))[1].controller.hidden)


@pytest.mark.parametrize("batch", [1, 7])
def test_a_dnc_state_with_random_contents_packs_and_unpacks_exactly(batch):
    core, random = dnc.DNC(), np.random.default_rng(0)
    state = tf.nest.map_structure(
        lambda x: floats(random.normal(size=x.shape)), core.initial_state(batch)
    )
    back = unpack_state(pack_state(state), core.initial_state(1))
    assert isinstance(back.access, dnc.AccessState)
    tf.nest.map_structure(np.testing.assert_array_equal, state, back)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_default_dnc_trains_on_one_element_spaces():
    one = Discrete(1)
    with tiny(
        "a2c", tfrl.DNCConfig(), env=Toy, env_config={"obs": one, "action": one}
    ).build() as algo:
        assert algo.train()["learner/skipped_gradients"] == 0
        assert algo.policy.act(0)[0] == 0


def test_weight_names_do_not_depend_on_what_was_built_before():
    def names():
        core = Sum("spare")
        core.extra = [keras.layers.Dense(2)]
        core.extra[0].build((None, 2))
        core.build((None, None, 5))
        return list(named_variables(core))

    assert names() == names() == ["extra/0/bias", "extra/0/kernel", "variable", "variable_2"]


def test_the_normaliser_matches_numpy_and_ignores_masked_rows():
    random, normalizer = np.random.default_rng(0), Normalizer([3])
    data = random.normal([1000, 0, 7], [2, 1e-4, 0], (300, 3)).astype(np.float32)
    kept = random.random(300) < 0.7
    normalizer.update(data, floats(np.zeros(300)))
    for part in (slice(0, 40), slice(40, 300)):
        normalizer.update(np.where(kept[:, None], data, 1e6)[part], floats(kept[part] * 1.0))
    np.testing.assert_allclose(normalizer.mean, data[kept].mean(0, np.float64), rtol=1e-5)
    np.testing.assert_allclose(normalizer.std, data[kept].std(0, np.float64), rtol=1e-3, atol=1e-9)
    np.testing.assert_allclose(np.std(normalizer(data[kept]), 0), [1, 1, 0], atol=1e-2)


@pytest.mark.parametrize(("reward", "ends", "size"), [(2, False, 20), (2, True, 2), (0, True, 1)])
def test_the_return_scale_of_a_constant_reward_is_its_return(reward, ends, size):
    scale = ReturnScale()
    scale.observe(tf.fill([4, 2], float(reward)), tf.fill([4, 2], ends), tf.ones([4, 2]))
    np.testing.assert_allclose(scale.scale(0.9), size, rtol=1e-5)


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_the_written_out_gradient_of_a_sequence_is_that_of_its_steps(kind):
    core, random = kind(4), np.random.default_rng(0)
    inputs, is_first = floats(random.normal(size=(5, 3, 2))), random.random((5, 3)) < 0.3
    start = tf.nest.map_structure(lambda x: x + random.normal(size=x.shape), core.initial_state(3))
    core.build(inputs.shape)

    def gradients(cuts):
        sources = [inputs, *tf.nest.flatten(start), *(weight.value for weight in core.weights)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            state, loss = start, 0
            for rows in cuts:
                outputs, state = core(inputs[rows], tf.constant(is_first[rows]), state)
                loss += tf.reduce_sum(tf.sin(outputs + 1))
            loss += tf.reduce_sum(tf.nest.flatten(state)[-1] ** 2)
        return tape.gradient(loss, sources)

    steps = gradients([slice(t, t + 1) for t in range(5)])
    for whole, expected in zip(gradients([slice(5)]), steps, strict=True):
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(whole, expected, atol=1e-5)


@pytest.mark.slow
def test_the_attention_penalty_is_zero_when_even_and_frees_a_stuck_head():
    allowed, scores = tf.constant([[[False, True, True]]]), tf.Variable([[[[-1e30, 0.0, 0.0]]]])
    assert abs(sharpness(tf.nn.softmax(scores), allowed)) < 1e-6
    scores.assign_add([[[[0.0, 40.0, 0.0]]]])
    with tf.GradientTape() as tape:
        penalty = sharpness(tf.nn.softmax(scores), allowed)
    np.testing.assert_allclose(tape.gradient(penalty, scores)[0, 0, 0], [0, 0.5, -0.5], atol=1e-5)
    model = {"name": "gtrxl", "attention_penalty": 0.1}
    with tiny(model=model).build() as algo:
        assert algo.train()["learner/model_loss"] > 0
