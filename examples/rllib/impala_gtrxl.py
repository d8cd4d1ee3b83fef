"""IMPALA with GTrXL on the stateless cart-pole: four workers, through `tune.run`.

python -m examples.rllib.impala_gtrxl --seed=100
"""

from ray import tune

from examples.rllib import common
from tfrl.compat.rllib import GTrXLNet, StatelessCartPole, register_with_tune


def train(seed, storage_path):
    register_with_tune()
    config = {
        "env": StatelessCartPole,
        "seed": seed,
        "gamma": 0.99,
        "num_workers": 4,
        "lr": 0.0008,
        "entropy_coeff": 0.01,
        "vf_loss_coeff": 0.001,
        "model": {
            "custom_model": GTrXLNet,
            "max_seq_len": 65,
            "custom_model_config": {
                "num_transformer_units": 1,
                "attention_dim": 64,
                "num_heads": 1,
                "head_dim": 32,
                "memory_inference": 10,
                "memory_training": 10,
                "position_wise_mlp_dim": 32,
            },
        },
    }
    stop = {"episode_reward_mean": 150, "timesteps_total": 5_000_000}
    analysis = tune.run("IMPALA", config=config, stop=stop, storage_path=storage_path, verbose=1)
    return analysis.trials[0].last_result


if __name__ == "__main__":
    common.main(train, num_cpus=5)
