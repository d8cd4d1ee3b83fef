"""From raw observations of any space to one vector of features."""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfrl.base.errors import ConfigError
from tfrl.configs.models import ModelConfig
from tfrl.configs.stored_model import StoredModel
from tfrl.models import image_networks
from tfrl.models.keras_encoder import KerasEncoder
from tfrl.models.layers import user_layer
from tfrl.models.normalizer import Normalizer
from tfrl.models.pictures import channels_last, picture_input
from tfrl.specs.pictures import Picture
from tfrl.specs.spaces import Field, Layout


def one_hots(indices: tf.Tensor, counts: np.ndarray) -> tf.Tensor:
    """Float indices `[..., G]` as G one-hot vectors side by side, `[..., sum(counts)]`."""
    choices = np.concatenate([np.arange(count) for count in counts]).astype(np.float32)
    if len(counts) > 1:
        indices = tf.gather(indices, np.repeat(np.arange(len(counts)), counts), axis=-1)
    return tf.cast(tf.equal(indices, choices), tf.float32)


class FieldEncoder(keras.layers.Layer):
    """One field as float32: discrete values one-hot, a Box standardised, images channels last."""

    def __init__(self, field: Field, normalize: bool, picture: Picture | None) -> None:
        super().__init__()
        self.field, self.picture = field, picture
        self.normalizer = None
        if normalize and not field.is_discrete:
            sample = self._floats(tf.zeros([1, *field.shape]))
            self.normalizer = Normalizer(sample.shape[3 if picture else 1 :])
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        field = self.field
        if field.is_discrete:
            indices = tf.cast(tf.cast(inputs, tf.int64) - field.starts, tf.float32)
            indices = tf.reshape(indices, [-1, field.size])
            return indices if field.is_binary else one_hots(indices, field.counts.ravel())
        x = self._floats(inputs)
        if self.normalizer:
            return self.normalizer(x)
        return x / 255 if self.picture and field.dtype == np.uint8 else x

    def update(self, inputs: tf.Tensor, weights: tf.Tensor) -> None:
        if self.normalizer:
            self.normalizer.update(self._floats(inputs), weights)

    def _floats(self, inputs: tf.Tensor) -> tf.Tensor:
        x = tf.cast(inputs, tf.float32)
        return channels_last(x, self.picture) if self.picture else x


def _image_network(name: str, picture: Picture) -> keras.layers.Layer:
    if name == "grid" or (name == "auto" and not picture.is_frame):
        return image_networks.Grid(max(picture.shape[:2]))
    others = {"impala": image_networks.Impala, "halving": image_networks.Halving}
    return others.get(name, image_networks.Nature)()


class Encoder(keras.layers.Layer):
    """Maps one `[T, B, ...]` tensor for each field to `[T, B, F]`.

    The model's own `encoder` gets the encoded fields as `[N, ...]`, nested like the space. Without
    one, pictures go through convolutions and everything is joined.
    """

    def __init__(self, layout: Layout, normalize: bool, model: ModelConfig) -> None:
        super().__init__()
        self.layout = layout
        self.custom = (
            KerasEncoder(model.encoder, layout, **model.encoder_kwargs)
            if isinstance(model.encoder, StoredModel)
            else model.encoder and user_layer(model.encoder, model.encoder_kwargs)
        )
        pictures = model.pictures_in(layout)
        self.fields = [
            picture_input(picture, normalize)
            if picture and not model.takes_plain_pictures
            else FieldEncoder(field, normalize, picture)
            for field, picture in zip(layout.fields, pictures, strict=True)
        ]
        # The fields that its own encoder leaves to the usual one.
        is_model = isinstance(self.custom, KerasEncoder)
        read = self.custom.reads if is_model else range(len(pictures) * bool(self.custom))
        self.usual = tuple(i for i in range(len(pictures)) if i not in read)
        self.images = {
            str(i): _image_network(model.image_encoder, picture)
            for i, picture in enumerate(pictures)
            if picture and i in self.usual
        }
        self.built = True

    def call(self, obs: Sequence[tf.Tensor]) -> tf.Tensor:
        rows = self._rows(obs)
        if isinstance(self.custom, KerasEncoder):
            encoded = tf.concat([self.custom(rows), *self._usual(rows)], 1)
        elif self.custom:
            parts = [field(leaf) for field, leaf in zip(self.fields, rows, strict=True)]
            encoded = self.custom(self.layout.nest(parts))
        else:
            encoded = tf.concat(self._usual(rows), 1)
        if encoded.shape.rank != 2:
            raise ConfigError(f"An encoder must return [N, features], not {encoded.shape}.")
        return tf.reshape(encoded, [obs[0].shape[0], -1, encoded.shape[-1]])

    def update(self, obs: Sequence[tf.Tensor], weights: tf.Tensor) -> None:
        """Merges the rows that `weights` marks into the running statistics."""
        for field, leaf in zip(self.fields, self._rows(obs), strict=True):
            field.update(leaf, tf.reshape(weights, [-1]))

    def held(self, obs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The same fields, with their nearly constant numbers kept within the range seen."""
        return [
            field.normalizer.held(tf.cast(leaf, tf.float32))
            if not field.picture and field.normalizer
            else leaf
            for field, leaf in zip(self.fields, obs, strict=True)
        ]

    def _usual(self, rows: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        parts = {str(i): self.fields[i](rows[i]) for i in self.usual}
        parts |= {key: network(parts[key]) for key, network in self.images.items()}
        return [tf.reshape(x, [-1, math.prod(x.shape[1:])]) for x in parts.values()]

    def _rows(self, obs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.reshape(x, [-1, *f.shape]) for x, f in zip(obs, self.layout.fields, strict=True)]
