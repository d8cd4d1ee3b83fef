# tfrl train --config=examples/pg_cartpole.yaml --stop_return=150
algo: pg
env: CartPole-v1
