"""Writes a network as a SavedModel, in TF Serving's layout."""

import shutil
import tempfile
from pathlib import Path

import tensorflow as tf

from tfrl import files
from tfrl.configs.common import Config
from tfrl.policy.graph import describe, signatures
from tfrl.policy.network import Network
from tfrl.serving.saved_model import DESCRIPTION


def export_network(network: Network, config: Config, export_dir: str | Path) -> Path:
    """Adds the next numbered version to `export_dir`. It appears whole or not at all."""
    base, description = Path(export_dir).expanduser(), describe(network, config).to_text()
    functions = {
        name: tf.function(
            lambda run=run, **inputs: run(inputs), autograph=False
        ).get_concrete_function(**specs)
        for name, (run, specs) in signatures(network).items()
    }
    functions["describe"] = tf.function(
        lambda request: {"description": tf.fill(tf.shape(request), description)}, autograph=False
    ).get_concrete_function(tf.TensorSpec([None], tf.bool, "request"))
    module = tf.Module()
    module.used = list({id(v): v for f in functions.values() for v in f.variables}.values())

    with files.writing(f"the export {base}"):
        base.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(files.PARTIAL, ".", base))  # TF Serving ignores this name.
        try:
            draft = scratch / "model"
            tf.saved_model.save(module, str(draft), functions)
            (draft / DESCRIPTION).parent.mkdir()
            (draft / DESCRIPTION).write_text(description, encoding="utf-8")
            versions = [int(path.name) for path in files.numbered(base)]
            return draft.rename(base / str(max(versions, default=0) + 1))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
