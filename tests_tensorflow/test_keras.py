import keras
import numpy as np
import pytest

import nonlin

X = np.linspace(-2, 2, 64, dtype=np.float32).reshape(16, 4)
Y = np.sin(X[:, :1])


def network(activation):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, activation), keras.layers.Dense(8), keras.layers.Activation(activation)]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


def test_a_model_trains_as_with_keras_own_activation_and_is_saved(tmp_path):
    ours, theirs = network(nonlin.mish), network("mish")
    losses = [model.fit(X, Y, epochs=5, shuffle=False, verbose=0).history["loss"] for model in (ours, theirs)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert losses[0][-1] < losses[0][0]

    ours.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects={"Activation": nonlin.Activation})
    assert loaded.layers[0].activation is loaded.layers[2].activation is nonlin.mish
    assert np.array_equal(loaded(X), ours(X))


def test_a_variable_is_an_argument_as_it_is():
    np.testing.assert_allclose(nonlin.swish(X, keras.Variable(np.float32(2))), nonlin.swish(X, 2))


def test_a_saved_name_imports_nothing():
    with pytest.raises(ValueError, match="import this"):
        nonlin.Activation.from_config({"module": "this", "name": "s"})


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_layers_weight_is_a_parameter(policy):
    class Leaky(keras.layers.Layer):
        def build(self, shape):
            self.slope = self.add_weight(shape=shape[1:2], initializer="zeros")

        def call(self, x):
            return nonlin.prelu(x, self.slope)

    model = keras.Sequential([keras.Input((4, 1)), Leaky(dtype=policy)])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(X[..., None], np.where(X > 0, X, X / 2)[..., None], epochs=30, verbose=0)
    np.testing.assert_allclose(model.weights[0].numpy(), 0.5, atol=0.01)
