stop_steps: 1.0
