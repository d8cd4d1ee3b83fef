stop_steps: 30.0
