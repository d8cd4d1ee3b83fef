#!/usr/bin/env bash
# Two steps of a tfrl/StatelessCartPole-v0 episode, with curl and jq.
#   bash examples/serving/two_steps.sh [http://localhost:8501/v1/models/demo]
set -euo pipefail
model=${1:-http://localhost:8501/v1/models/demo}

# An episode stays on one version: a state means nothing to another.
version=$(curl -fsS "$model/metadata" | jq -r .model_spec.version)
predict() { curl -fsS --data-binary @- "$model/versions/$version:predict"; }

# The model says how long its state is.
size=$(echo '{"signature_name": "describe", "instances": [true]}' | predict |
  jq '.predictions[0] | fromjson | .state_size')

# The first step: with is_first, any state of that length will do.
first=$(jq -n --argjson size "$size" \
  '{instances: [{obs: [0.01, -0.02], reward: 0, is_first: true, state: [range($size) | 0]}]}' |
  predict)
echo "$first" | jq '.predictions[0].action'

# Every later step hands back the state that the last one gave.
echo "$first" |
  jq '{instances: [{obs: [0.01, -0.03], reward: 1, is_first: false, state: .predictions[0].next_state}]}' |
  predict | jq '.predictions[0].action'
