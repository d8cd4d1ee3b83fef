"""Plays one episode with a served policy, using neither tfrl nor TensorFlow.

python examples/serving/client.py [http://localhost:8501/v1/models/demo]
"""

import json
import random
import sys
import urllib.request

import gymnasium

model = sys.argv[1] if len(sys.argv) > 1 else "http://localhost:8501/v1/models/demo"


def call(path, body=None):
    with urllib.request.urlopen(model + path, body and json.dumps(body).encode(), 10) as answer:
        return json.load(answer)


predict = f"/versions/{call('/metadata')['model_spec']['version']}:predict"  # Stay on one version.
about = json.loads(call(predict, {"signature_name": "describe", "inputs": [True]})["outputs"][0])
signature = "sample" if about.get("acts") == "sampled" else "serving_default"  # As its run chose.
row = {"reward": 0.0, "is_first": True, "state": [0.0] * about["state_size"]}

env = gymnasium.make("CartPole-v1")
(obs, _), total, done = env.reset(seed=0), 0.0, False
while not done:
    row["obs"] = obs[::2].tolist()  # tfrl/StatelessCartPole-v0 hides the two velocities.
    if signature == "sample":
        row["noise"] = [random.random() for _ in range(about["noise_size"])]
    (answer,) = call(predict, {"signature_name": signature, "instances": [row]})["predictions"]
    obs, reward, terminated, truncated, _ = env.step(answer["action"])
    row = {"reward": reward, "is_first": False, "state": answer["next_state"]}
    total, done = total + reward, terminated or truncated
print(total)
