# tfrl train --config=examples/ppo_pendulum.yaml --stop_return=-250
algo: ppo
env: Pendulum-v1
gamma: 0.95
