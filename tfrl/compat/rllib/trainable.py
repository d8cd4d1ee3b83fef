"""tfrl's algorithms as Ray Tune's trainables, under RLlib's names."""

import logging
import os
from pathlib import Path
from typing import Any, ClassVar

from ray import tune
from ray.tune.registry import register_input, registry_contains_input, registry_get_input

from tfrl.base import registry
from tfrl.compat.rllib import keys, tune_private
from tfrl.compat.rllib.algorithm import Algorithm, get_algorithm_class
from tfrl.compat.rllib.builder import AlgorithmConfig
from tfrl.compat.rllib.models import ModelCatalog, find_custom_model
from tfrl.compat.rllib.reading import flat_items
from tfrl.compat.rllib.translate import translate
from tfrl.envs.making import find_env

# A key that holds a name -> how the driver looks the name up, and how a trial registers it.
# It travels in Tune's registry of inputs, which takes any callable to every process of a job.
_NAMED: dict[str, tuple[Any, Any]] = {
    "env": (find_env, registry.register_env),
    "model.custom_model": (find_custom_model, ModelCatalog.register_custom_model),
}
_log = logging.getLogger("tfrl")


class Trainable(tune.Trainable):
    algo: ClassVar[str]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Tune calls this in the driver for each trial, so a bad config fails before any starts."""
        translation = translate(cls.algo, config)
        settings = translation.config()
        for key, name, shared_as in _names(config):
            if key != "env" or settings.env == name:  # Not a class's path.
                register_input(shared_as, _NAMED[key][0](name))
        own = {"CPU": settings.num_threads or 1, "GPU": translation.num_gpus}
        each = settings.online.num_cpus_per_worker if settings.online else 0
        workers = [{"CPU": each}] * settings.workers if each else []
        return tune.PlacementGroupFactory([own, *workers])

    def setup(self, config: dict[str, Any]) -> None:
        for key, name, shared_as in _names(config):
            if registry_contains_input(shared_as):
                _NAMED[key][1](name, registry_get_input(shared_as))
        # Other trials share this machine, so TensorFlow keeps to the CPUs that were asked for.
        translation = translate(self.algo, config)
        threads = translation.values.get("num_threads", 1)
        if not translation.num_gpus:  # Ray shows every GPU to an actor that asked for none.
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        self._keys = config | {"num_threads": threads}
        self._algorithm: Algorithm | None = None

    def _built(self, checkpoint: str | None = None) -> Algorithm:
        """Not before it is needed: a trial that is restored would start its workers twice."""
        if self._algorithm is None:
            cls = get_algorithm_class(self.algo)
            self._algorithm = cls(self._keys, from_checkpoint=checkpoint)
        return self._algorithm

    def step(self) -> dict[str, Any]:
        return self._built().train()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._built().save_checkpoint(checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.cleanup()
        self._built(checkpoint)

    def _export_model(self, export_formats: list[str], export_dir: str) -> dict[str, str]:
        """Tune's hook for an experiment's `export_formats`."""
        if others := set(export_formats) - {"model"}:
            _log.warning("No effect here: `export_formats` %s (only `model` is written).", others)
        if "model" not in export_formats:
            return {}
        return {"model": str(self._built().export(Path(export_dir, "model")))}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """For `reuse_actors`: the next trial starts anew in this process."""
        self.cleanup()
        self.setup(new_config)
        return True

    def cleanup(self) -> None:
        algorithm, self._algorithm = self._algorithm, None
        if algorithm:
            algorithm.stop()


def _names(config: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each key that holds a registered name, the name, and its entry in Tune's registry."""
    return [
        (key, name, f"tfrl:{key}:{name.encode().hex()}")
        for key, name in flat_items(config)
        if key in _NAMED and isinstance(name, str) and ":" not in name
    ]


def register() -> None:
    tune_private.accept_as_config(AlgorithmConfig)
    tune_private.keep_trainables(keys.ALGORITHMS)
    for name, algo in keys.ALGORITHMS.items():
        tune.register_trainable(name, type(name, (Trainable,), {"algo": algo}))
