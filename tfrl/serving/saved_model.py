"""Runs an exported SavedModel in this process."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tfrl import files
from tfrl.errors import CheckpointError
from tfrl.policy.description import Description
from tfrl.policy.policy import Policy

DESCRIPTION = "assets.extra/tfrl.json"


def find(path: Path) -> Path | None:
    """`path` if it is one version of an export, or else the highest version in it."""
    versions = [path, *reversed(files.numbered(path))]
    return next((version for version in versions if (version / "saved_model.pb").exists()), None)


def load(version: Path) -> Policy:
    try:
        description = Description.from_text((version / DESCRIPTION).read_bytes(), version)
    except OSError:
        raise CheckpointError(f"{version} is not a tfrl export: it has no {DESCRIPTION}.") from None
    import tensorflow as tf

    try:
        model = tf.saved_model.load(str(version))
    except Exception as error:  # Damage shows in too many ways to list.
        raise CheckpointError(f"The export {version} is damaged: {error}") from None

    def run(signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = model.signatures[signature](
            **{name: tf.constant(x) for name, x in inputs.items()}
        )
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return Policy(description, run)
