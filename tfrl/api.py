"""The public configs, and the one table each of algorithms and of models.

Classes are named here and not imported, so that `import tfrl` does not load TensorFlow.
"""

from typing import TYPE_CHECKING

from tfrl.base import registry
from tfrl.base.errors import ConfigError
from tfrl.configs import models, off_policy, offline, on_policy, plain
from tfrl.configs.common import Config
from tfrl.training import setup

if TYPE_CHECKING:
    from tfrl.training.algorithm import Algorithm


class Buildable:
    def build(self: Config) -> "Algorithm":  # type: ignore[misc]
        """Creates the model, the workers and the learner.

        Returns:
          The algorithm. Use it in a `with` block.

        Raises:
          ConfigError: The settings do not fit the environment or the machine, or `tracking` is
            set, which needs `tfrl.train`.
        """
        if self.tracking:
            raise ConfigError(
                "`tracking` needs a run's directory: use `tfrl.train` with a `run_dir`."
            )
        return setup.build(self)


class PGConfig(on_policy.PGSettings, Buildable):
    """The plain policy gradient."""


class A2CConfig(on_policy.A2CSettings, Buildable):
    """Advantage actor-critic."""


class A3CConfig(on_policy.A3CSettings, Buildable):
    """Asynchronous advantage actor-critic."""


class PPOConfig(on_policy.PPOSettings, Buildable):
    """Proximal policy optimisation."""


class IMPALAConfig(on_policy.IMPALASettings, Buildable):
    """The importance-weighted actor-learner architecture."""


class DQNConfig(off_policy.DQNSettings, Buildable):
    """Deep Q-learning."""


class ApexConfig(off_policy.ApexSettings, Buildable):
    """Deep Q-learning with distributed prioritised replay."""


class SACConfig(off_policy.SACSettings, Buildable):
    """Soft actor-critic."""


class BCConfig(offline.BCSettings, Buildable):
    """Behaviour cloning."""


class IQLConfig(offline.IQLSettings, Buildable):
    """Implicit Q-learning, which improves on logged episodes."""


class DTConfig(offline.DTSettings, Buildable):
    """The Decision Transformer."""


def add_algorithm(name: str, config: type[Config], learner: str, source: str) -> None:
    config.algo, config.learner_class, config.source_class = name, learner, source
    plain.CONFIGS[name] = config


def add_model(name: str, config: type[models.ModelConfig], core: str | None) -> None:
    models.MODELS[name], registry.BUILT_IN_MODELS[name] = config, core


add_algorithm("pg", PGConfig, "tfrl.algos.pg:PGLearner", "tfrl.sources.fresh:Fresh")
add_algorithm("a2c", A2CConfig, "tfrl.algos.a2c:A2CLearner", "tfrl.sources.fresh:Fresh")
add_algorithm("a3c", A3CConfig, "tfrl.algos.a3c:A3CLearner", "tfrl.sources.fresh:Gradients")
add_algorithm("ppo", PPOConfig, "tfrl.algos.ppo:PPOLearner", "tfrl.sources.fresh:Fresh")
add_algorithm("impala", IMPALAConfig, "tfrl.algos.impala:IMPALALearner", "tfrl.sources.fresh:Queue")
add_algorithm("dqn", DQNConfig, "tfrl.algos.dqn:DQNLearner", "tfrl.sources.replay:Replayed")
add_algorithm("apex", ApexConfig, "tfrl.algos.dqn:DQNLearner", "tfrl.sources.replay:Sharded")
add_algorithm("sac", SACConfig, "tfrl.algos.sac:SACLearner", "tfrl.sources.replay:Replayed")
add_algorithm("iql", IQLConfig, "tfrl.algos.iql:IQLLearner", "tfrl.sources.logs:LoggedBatches")
add_algorithm("bc", BCConfig, "tfrl.algos.bc:BCLearner", "tfrl.sources.logs:LoggedFragments")
add_algorithm("dt", DTConfig, "tfrl.algos.dt:DTLearner", "tfrl.sources.logs:LoggedWindows")

add_model("mlp", models.MLPConfig, None)
add_model("lstm", models.LSTMConfig, "tfrl.models.recurrent:LSTM")
add_model("gru", models.GRUConfig, "tfrl.models.recurrent:GRU")
add_model("lru", models.LRUConfig, "tfrl.models.lru:LRU")
add_model("gtrxl", models.GTrXLConfig, "tfrl.models.gtrxl:GTrXL")
add_model("dnc", models.DNCConfig, "tfrl.models.dnc:DNC")
